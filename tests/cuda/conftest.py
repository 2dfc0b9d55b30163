import functools

import pytest

from tests.cuda.programs import EmulatedGpu


@pytest.fixture
def create_gpu(monkeypatch):
    return functools.partial(EmulatedGpu, monkeypatch)
