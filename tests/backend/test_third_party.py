"""A third-party backend is discovered through its entry point, and passes the shared suite."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BACKEND_PATH = Path(__file__).with_name("tiny_backend.py")


def test_tiny_backend_is_under_fifty_lines():
    assert len(BACKEND_PATH.read_text().splitlines()) < 50


@pytest.mark.parametrize(
    "test_arguments",
    [
        pytest.param(
            ["tests/compiler", "tests/network", "tests/runtime", "--ignore-glob=*autodiff*"],
            id="mathematics",
        ),
        pytest.param(["tests"], id="all", marks=pytest.mark.slow),
    ],
)
def test_tiny_backend_passes_shared_suite(tmp_path, test_arguments):
    shutil.copy(BACKEND_PATH, tmp_path)
    dist_info = tmp_path / "tiny_backend-1.0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny-backend\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[hadamard.backends]\ntiny = tiny_backend:Tiny\n")
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    options = ["--backends=tiny", "-m", "shared and not slow", "-q", "-p", "no:cacheprovider"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *test_arguments, *options],
        cwd=BACKEND_PATH.parents[2],
        env=os.environ | {"PYTHONPATH": python_path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert int(re.search(r"(\d+) passed", process.stdout)[1]) > 30, process.stdout
