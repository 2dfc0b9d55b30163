import signal
import subprocess
import sys

import pytest

from hadamard_numpy.target import BFLOAT16_TARGETS, TARGETS, get_host_target


def run_with_guard_pages(root_directory, *arguments):
    command = [sys.executable, "-m", "tests.numpy_backend.guard_pages", *arguments]
    return subprocess.run(command, cwd=root_directory, capture_output=True, text=True)


def test_kernels_stay_in_bounds_and_guard_pages_detect_an_overrun(pytestconfig):
    process = run_with_guard_pages(pytestconfig.rootpath, get_host_target().name, "2", "overrun")
    assert process.stdout.strip() == "no invalid access", process.stderr
    assert -process.returncode in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.slow
@pytest.mark.parametrize("target_name", TARGETS | BFLOAT16_TARGETS)
def test_kernels_stay_in_bounds_for_random_shapes(pytestconfig, target_name):
    process = run_with_guard_pages(pytestconfig.rootpath, target_name, "30")
    assert process.returncode == 0, process.stderr
