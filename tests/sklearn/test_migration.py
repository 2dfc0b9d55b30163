"""Loads the pickles of commit dfd6b2f, which fixtures/write_pickles.py wrote."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

pd = pytest.importorskip("pandas")

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
ESTIMATOR_CASES = [
    "regressor",
    "classifier",
    "multilabel",
    "multioutput",
    "unprepared",
    "early_stopping",
    "warm_start",
]
ALL_CASES = [*ESTIMATOR_CASES, "preparation"]


def load_case(name):
    case = pickle.loads((FIXTURE_DIRECTORY / f"dfd6b2f_{name}.pickle").read_bytes())
    if "columns" in case:
        case["query"] = pd.DataFrame(case["query"], columns=case["columns"])
    return case


@pytest.mark.parametrize("name", ALL_CASES)
def test_legacy_pickle_preserves_predictions(name):
    case = load_case(name)
    for model in (case["model"], pickle.loads(pickle.dumps(case["model"]))):
        actual = getattr(model, case["method"])(case["query"])
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, case["expected"], rtol=1e-5, atol=1e-6)
        else:
            np.testing.assert_array_equal(actual, case["expected"])


@pytest.mark.parametrize("name", ALL_CASES)
def test_migration_leaves_no_legacy_objects(name):
    assert b"hadamard.sklearn.migration" not in pickle.dumps(load_case(name)["model"])


@pytest.mark.parametrize("name", ESTIMATOR_CASES)
def test_legacy_pickle_resumes_training(name):
    case = load_case(name)
    model, x = case["model"], case["query"]
    epoch_count = len(model.loss_curve_)
    assert model.n_iter_ == epoch_count
    model.set_params(warm_start=True, early_stopping=False, max_iter=2).fit(x, model.predict(x))
    assert (model.n_iter_, len(model.loss_curve_)) == (2, epoch_count + 2)
    assert np.isfinite(model.loss_)
    assert not hasattr(clone(model), "network_")


def test_legacy_pickle_learns_new_categories():
    model = load_case("regressor")["model"].set_params(learning_rate_init=0.03)
    rows = [[0.0, color, 7.0, None, "1"] for color in ["violet", "amber"] * 100]
    y = np.tile([3.0, -3.0], 100)
    for _ in range(30):
        model.partial_fit(rows, y)
    assert model.score(rows, y) > 0.9


def test_legacy_pickle_loads_without_importing_hadamard_first():
    script = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    path = FIXTURE_DIRECTORY / "dfd6b2f_multioutput.pickle"
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)
