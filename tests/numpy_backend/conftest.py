import pytest

from hadamard_numpy import backend
from hadamard_numpy.target import TARGETS
from tests.numpy_backend.simulated_target import get_native_or_simulated_target


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Makes the backend compile for each instruction set in turn."""
    selected_target = get_native_or_simulated_target(request.param)
    monkeypatch.setattr(backend, "get_host_target", lambda precision: selected_target)
    return selected_target
