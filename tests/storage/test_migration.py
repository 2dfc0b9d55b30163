"""Pickles written by commit dfd6b2f load and resume. Never regenerate the fixtures."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hadamard as hd
from hadamard.equations.losses import get_loss
from hadamard.results.report import Finding
from tests.storage import user_code
from tests.storage.fixtures.write_pickles import X, Y

FIXTURES = Path(__file__).parent / "fixtures"
# The last loss of three more epochs, as fixtures/write_pickles.py printed it.
EXPECTED_LOSSES = {
    "user_functions": 0.13091415,
    "init_function": 1.3548145,
    "warm_up_cosine": 0.16507088,
    "step_decay": 0.12047027,
    "lambda_schedule": 0.10659336,
    "missing_schedule": 0.10659336,
}


def load_fixture(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", EXPECTED_LOSSES)
def test_network_resumes_training(name):
    net, optimizer = load_fixture(name), None
    if name.endswith("_schedule"):
        with pytest.raises(ValueError, match="optimizer"):
            net.fit(X, Y)
        optimizer = hd.Adam(user_code.decay_lr)
    history = net.fit(X, Y, epochs=3, optimizer=optimizer)
    assert history.loss[-1] == pytest.approx(EXPECTED_LOSSES[name], rel=1e-4)


@pytest.mark.parametrize("name", EXPECTED_LOSSES)
def test_new_pickle_has_no_legacy_import_paths(name):
    content = pickle.dumps(load_fixture(name))
    for legacy_name in (b"_Dispensable", b"_recovered", b"not_stored"):
        assert legacy_name not in content


def test_results_and_layers_load():
    values = load_fixture("other_objects")
    assert isinstance(values["history"], hd.History)
    assert [layer.name for layer in values["history"].reports[0].layers] == ["dense1", "dense2"]
    assert values["layer_values"][0].delta.shape == (1, 2)
    expected_layers = [hd.Residual(hd.Dense(2, 2), "tanh"), hd.Dense(2, 1)]
    actual, expected = (
        hd.Network(layers, seed=0, jit=False) for layers in (values["layers"], expected_layers)
    )
    np.testing.assert_array_equal(actual.predict(X), expected.predict(X))


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("hadamard.equations.losses", "built_in_loss", get_loss),
        ("hadamard.diagnosis.report", "Finding", Finding),
    ],
)
def test_import_paths_absent_from_the_fixtures_resolve(module, name, expected):
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is expected


def test_pickle_loads_before_hadamard_is_imported():
    script = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    content = (FIXTURES / "other_objects.pickle").read_bytes()
    subprocess.run([sys.executable, "-c", script], input=content, check=True)
