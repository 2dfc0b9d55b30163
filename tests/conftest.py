import functools
from collections import Counter

import numpy as np
import pytest

import hadamard as hd
from tests.backends import BACKENDS, DEFAULT_BACKENDS, create_network_factory

MARKED_DIRECTORIES = ("cuda", "jax_backend")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default=",".join(DEFAULT_BACKENDS),
        help=f"for the shared suite, separated by commas: {', '.join(BACKENDS)}, or any installed",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "shared: runs on each backend; given automatically")
    for name in MARKED_DIRECTORIES:
        config.addinivalue_line("markers", f"{name}: in tests/{name}; given automatically")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("backends").split(","))


def pytest_itemcollected(item):
    if "backend" in getattr(item, "fixturenames", ()):
        item.add_marker("shared")
    for name in MARKED_DIRECTORIES:
        if item.path.is_relative_to(item.config.rootpath / "tests" / name):
            item.add_marker(name)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", ())
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.items():
        if "backend cannot run" in reason:
            terminalreporter.line(f"{count} skipped because {reason}", yellow=True)


@pytest.fixture
def network_factory(backend):
    """`hd.Network` with seed 0, on each backend in turn. A test that asks for it is shared."""
    return create_network_factory(backend)


@pytest.fixture(autouse=True)
def _no_backend_override(monkeypatch):
    monkeypatch.delenv("HADAMARD_BACKEND", raising=False)


@pytest.fixture(scope="session")
def blobs():
    """600 rows of 12 inputs, in four classes that are easy to tell apart."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=600)
    x = rng.normal(0, 0.7, (4, 12))[y] + rng.normal(0, 0.6, (600, 12))
    return x.astype(np.float32), y


@pytest.fixture
def create_classifier():
    """A network for `blobs` that needs no compiling, for what no backend has a part in."""
    return functools.partial(hd.Network, loss="cross_entropy", jit=False, seed=0)
