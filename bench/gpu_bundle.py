"""Builds a bundle for an offline GPU machine with Python 3.12, and does a dry run on the CPU.

    python -m bench.gpu_bundle --python PATH_TO_PYTHON_3.12

Copy build/gpu to that machine, and run `sh build/gpu/run.sh OUTPUT_DIRECTORY`.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from bench.gpu_check import ROOT

BUNDLE_DIRECTORY, DRY_RUN_DIRECTORY = ROOT / "build" / "gpu", ROOT / "build" / "gpu-dry-run"
# The packages expected on the GPU machine. The dry run installs exactly these.
PREINSTALLED_PACKAGES = (
    *("numpy==2.5.2", "cupy-cuda13x==14.2.0", "jax==0.11.2", "torch==2.11.0"),
    *("safetensors==0.8.0", "onnx==1.23.1", "llvmlite", "optax", "threadpoolctl", "tqdm"),
    *("matplotlib", "pandas", "psutil", "scikit-learn"),
    *("pytest==9.0.2", "pytest-benchmark==5.2.3", "pytest-xdist"),
)
BUNDLED_PACKAGES = ("array-api-compat", "array-api-strict")
_RUN_SCRIPT = """#!/bin/sh
# Installs the wheels into a temporary directory, and runs bench/gpu_check.py with these arguments.
set -eu
bundle=$(cd "$(dirname "$0")" && pwd)
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python3 -m pip install --quiet --ignore-requires-python --no-deps --no-index --target "$site" \\
    "$bundle"/wheels/*.whl
PYTHONPATH="$site:$bundle" python3 -P -m bench.gpu_check "$@"
"""


def build_bundle(extra_packages: list[str]) -> None:
    shutil.rmtree(BUNDLE_DIRECTORY, ignore_errors=True)
    for directory in ("bench", "docs", "examples", "tests"):
        shutil.copytree(
            ROOT / directory,
            BUNDLE_DIRECTORY / directory,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, BUNDLE_DIRECTORY)
    (BUNDLE_DIRECTORY / "run.sh").write_text(_RUN_SCRIPT)
    wheel_directory = BUNDLE_DIRECTORY / "wheels"
    _run_pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", wheel_directory, ROOT)
    target_options = ("--python-version=3.12", "--only-binary=:all:")
    _run_pip(
        sys.executable,
        "download",
        "--no-deps",
        *target_options,
        "--dest",
        wheel_directory,
        *BUNDLED_PACKAGES,
        *extra_packages,
    )
    size = sum(path.stat().st_size for path in BUNDLE_DIRECTORY.rglob("*"))
    print(f"{BUNDLE_DIRECTORY}: {size / 2**20:.1f} MiB", flush=True)


def execute_dry_run(python: str, stage_names: list[str]) -> int:
    """Run a copy of the bundle, so that no cache files are written to the original."""
    venv_directory, bundle_copy = DRY_RUN_DIRECTORY / "environment", DRY_RUN_DIRECTORY / "bundle"
    subprocess.run([python, "-m", "venv", venv_directory], check=True)
    _run_pip(venv_directory / "bin" / "python", "install", "--no-compile", *PREINSTALLED_PACKAGES)
    for path in bundle_copy.glob("*"):
        if path.is_dir() and path.name != "build":  # build/ caches the emulator's kernels
            shutil.rmtree(path)
    shutil.copytree(BUNDLE_DIRECTORY, bundle_copy, dirs_exist_ok=True)
    options = ["--dry-run", "--minutes=90", *(["--only", *stage_names] if stage_names else [])]
    path = f"{venv_directory / 'bin'}{os.pathsep}{os.environ['PATH']}"
    command = ["sh", bundle_copy / "run.sh", DRY_RUN_DIRECTORY / "results", *options]
    return subprocess.run(command, env=os.environ | {"PATH": path}).returncode


def _run_pip(python: str | Path, *arguments: str | Path) -> None:
    subprocess.run([python, "-m", "pip", "--quiet", *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--python", default="python3.12", help="interpreter for the dry run")
    parser.add_argument("--also", nargs="+", default=[], help="additional packages to bundle")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="STAGE", help="stages of the dry run"
    )
    parser.add_argument("--no-dry-run", "--no-rehearsal", action="store_true")
    options = parser.parse_args()
    build_bundle(options.also)
    if not options.no_dry_run:
        sys.exit(execute_dry_run(options.python, options.only))


if __name__ == "__main__":
    main()
