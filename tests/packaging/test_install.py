"""Installs the project as users do, into fresh environments outside the checkout.

These tests download packages. The git URL installs the last commit, not the working tree.
"""

import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ("hadamard", "hadamard_numpy", "hadamard_cupy", "hadamard_jax")
EXTRAS = "jax,onnx,plot,sklearn"

TRAINING_SCRIPT = """
import sys
import numpy as np
import hadamard as hd

assert hd.__file__.startswith(sys.prefix), hd.__file__
x = np.random.default_rng(0).standard_normal((512, 4))
y = (x[:, 0] > x[:, 1]).astype(int)
net = hd.Network([4, 16, 2], loss="cross_entropy", seed=0)
history = net.fit(x, y, epochs=20, optimizer=hd.Adam(0.02))
assert np.mean(net.classify(x) == y) > 0.95
net.save("net.safetensors")
assert np.array_equal(hd.load("net.safetensors").predict(x), net.predict(x))
assert not {"jax", "cupy", "onnx", "matplotlib", "sklearn", "pandas"} & sys.modules.keys()
"""
# Using a missing extra raises an error that contains its install command.
MISSING_EXTRAS_SCRIPT = """
import importlib

calls_by_extra = {
    "jax": lambda: net.to("jax"),
    "cuda1": lambda: net.to("cupy"),
    "onnx": lambda: net.export_onnx("net.onnx"),
    "plot": history.plot,
    "sklearn": lambda: importlib.import_module("hadamard.sklearn").NetworkClassifier,
}
for extra, call in calls_by_extra.items():
    try:
        call()
    except (hd.BackendError, ImportError) as error:
        assert f'pip install ".[{extra}' in str(error), error
    else:
        raise AssertionError(f"{extra} worked without being installed")
assert hd.Network([4, 2], backend="auto").backend == "numpy"
"""
EXTRAS_SCRIPT = """
import onnx
from hadamard.sklearn import NetworkClassifier

np.testing.assert_allclose(net.to("jax").predict(x), net.predict(x), atol=1e-5)
net.export_onnx("net.onnx")
onnx.checker.check_model("net.onnx")
history.plot().figure.savefig("history.png")
assert NetworkClassifier(random_state=0).fit(x, y).score(x, y) > 0.9
"""
# Numba also uses llvmlite, so each library must be able to compile after the other.
NUMBA_SCRIPT = """
import numba
import numpy as np

assert numba.njit(lambda values: (values * values).sum())(np.arange(4.0)) == 14
"""


def run_command(*command, directory):
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stdout + process.stderr


class Environment:
    def __init__(self, directory):
        self.directory = directory
        self.python = directory / "environment" / "bin" / "python"
        venv.create(directory / "environment", symlinks=True)

    def run_pip(self, *arguments):
        pip_command = [sys.executable, "-m", "pip", "--python", self.python]
        run_command(*pip_command, *arguments, directory=self.directory)

    def run_script(self, script):
        run_command(self.python, "-I", "-c", script, directory=self.directory)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, directory=directory)
    (path,) = directory.glob("*.whl")
    return path


@pytest.fixture(params=["wheel", "git"])
def url(request, wheel):
    return wheel.as_uri() if request.param == "wheel" else f"git+{ROOT.as_uri()}"


def test_wheel_contains_only_the_four_typed_packages(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert {name.partition("/")[0] for name in names} == set(PACKAGES)
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(names)


def test_install_without_extras(environment, url):
    environment.run_pip("install", f"hadamard @ {url}")
    environment.run_script(TRAINING_SCRIPT + MISSING_EXTRAS_SCRIPT)


def test_install_with_extras(environment, url):
    environment.run_pip("install", f"hadamard[{EXTRAS}] @ {url}")
    environment.run_script(TRAINING_SCRIPT + EXTRAS_SCRIPT)


def test_install_coexists_with_numba(environment, url):
    environment.run_pip("install", "numba")
    environment.run_pip("install", f"hadamard @ {url}")
    environment.run_pip("check")
    environment.run_script(NUMBA_SCRIPT + TRAINING_SCRIPT + NUMBA_SCRIPT)
    environment.run_script(TRAINING_SCRIPT + NUMBA_SCRIPT + TRAINING_SCRIPT)


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_cuda_extras_resolve(environment, wheel, extra):
    environment.run_pip("install", "--dry-run", f"hadamard[{extra}] @ {wheel.as_uri()}")
