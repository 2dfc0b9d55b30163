"""The caller's shardings, JAX settings and forks, each in a process with 4 devices."""

import subprocess
import sys

import pytest

from tests.jax_backend import caller_context

pytest.importorskip("jax")


@pytest.mark.parametrize("scenario", caller_context.SCENARIOS)
def test_scenario(scenario):
    command = [sys.executable, "-W", "error", caller_context.__file__, scenario]
    process = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stdout + process.stderr
