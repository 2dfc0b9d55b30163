"""Conformance to scikit-learn's estimator API, and completeness of the documentation."""

import inspect
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_estimator,
)

from hadamard.sklearn import NetworkClassifier, NetworkRegressor, TablePreparation

ESTIMATOR_CLASSES = [NetworkClassifier, NetworkRegressor]
MLP_CLASSES = [MLPClassifier, MLPRegressor]
EXPECTED_FAILED_CHECKS = {
    f"check_sample_weight_equivalence_on_{kind}_data": (
        "in shuffled mini-batches, weighting a row differs from repeating it"
    )
    for kind in ("dense", "sparse")
}


def run_checks(estimator):
    check_estimator(estimator, expected_failed_checks=EXPECTED_FAILED_CHECKS, on_skip=None)
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_check_estimator_without_jit(estimator_class):
    """jit=False avoids compiling each of the checks' shapes. BLAS needs float64 to pass them."""
    options = {"learning_rate": "cosine", "dropout": 0.0, "batch_size": 128, "max_iter": 30}
    run_checks(estimator_class((32,), jit=False, dtype="float64", **options))


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_check_estimator(estimator_class, prepare):
    run_checks(estimator_class(prepare=prepare))


def test_check_estimator_on_table_preparation():
    run_checks(TablePreparation())


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_tags_disable_no_checks(estimator_class):
    tags = get_tags(estimator_class())
    assert not (tags.classifier_tags or tags.regressor_tags).poor_score
    assert not (tags.no_validation or tags.non_deterministic or tags._skip_test)


def test_pipeline_clone_and_pickle():
    x, y = load_iris(return_X_y=True)
    model = make_pipeline(PCA(3), NetworkClassifier(random_state=0)).fit(x, y)
    assert model.score(x, y) > 0.95
    for model_copy in (pickle.loads(pickle.dumps(model)), clone(model).fit(x, y)):
        np.testing.assert_array_equal(model_copy.predict_proba(x), model.predict_proba(x))


@pytest.mark.slow
def test_parallel_grid_search_equals_serial():
    from joblib.externals.loky import get_reusable_executor

    x, y = load_iris(return_X_y=True)
    grid = {"learning_rate_init": [1e-7, 1e-2]}
    estimator = NetworkClassifier((8,), random_state=0)
    serial = GridSearchCV(estimator, grid, cv=2, n_jobs=1).fit(x, y)
    parallel = GridSearchCV(estimator, grid, cv=2, n_jobs=2).fit(x, y)
    get_reusable_executor().shutdown()
    assert parallel.best_params_ == {"learning_rate_init": 1e-2}
    np.testing.assert_array_equal(
        parallel.cv_results_["mean_test_score"], serial.cv_results_["mean_test_score"]
    )


def get_documented_names(documented_object, section):
    """Return the names in a section of a NumPy-style docstring."""
    docstring = inspect.getdoc(documented_object)
    body = docstring.partition(f"\n{section}\n{'-' * len(section)}\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^(\w[\w, ]*) : ", body, re.MULTILINE)
    return re.findall(r"\w+", " ".join(entries))


@pytest.mark.parametrize("estimator_class", [*ESTIMATOR_CLASSES, TablePreparation])
def test_docstrings_list_every_parameter(estimator_class):
    expected = list(inspect.signature(estimator_class).parameters)
    assert get_documented_names(estimator_class, "Parameters") == expected
    for name, method in inspect.getmembers(estimator_class, inspect.isfunction):
        if not name.startswith(("_", "set_")) and method.__module__.startswith("hadamard"):
            expected = list(inspect.signature(method).parameters)[1:]
            assert get_documented_names(method, "Parameters") == expected, name


@pytest.mark.parametrize("estimator_class", [*ESTIMATOR_CLASSES, TablePreparation])
def test_docstrings_list_every_fitted_attribute(estimator_class):
    x, y = load_iris(return_X_y=True)
    estimator = estimator_class().fit(x, y)
    attributes = {name for name in dir(estimator) if re.fullmatch(r"[a-z]\w*_", name)}
    documented = set(get_documented_names(estimator_class, "Attributes"))
    assert documented == attributes | {"feature_names_in_"}


def test_every_mlp_parameter_is_accepted():
    for mlp_class, estimator_class in zip(MLP_CLASSES, ESTIMATOR_CLASSES, strict=True):
        assert mlp_class().get_params().keys() <= estimator_class().get_params().keys()


@pytest.mark.slow
def test_most_mlp_tests_of_scikit_learn_pass(pytestconfig):
    command = [sys.executable, "-m", "bench.mlp_compatibility", "-q", "--tb=no"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 48
