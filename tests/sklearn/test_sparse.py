"""SciPy sparse inputs."""

import functools
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from hadamard.sklearn import NetworkClassifier, NetworkRegressor

X = sparse.random_array((600, 40), density=0.1, rng=0, format="csr")
Y = X @ np.random.default_rng(0).normal(size=40)
create_regressor = functools.partial(NetworkRegressor, (16,), jit=False, random_state=0)


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
@pytest.mark.parametrize("options", [{}, {"early_stopping": True}, {"solver": "lbfgs"}])
def test_sparse_rows_are_learned(convert, options):
    model = create_regressor(**options).fit(convert(X[:500]), Y[:500])
    assert model.score(convert(X[500:]), Y[500:]) > 0.9
    np.testing.assert_allclose(model.predict(X.toarray()), model.predict(convert(X)), atol=1e-5)


def test_partial_fit_learns_columns_that_were_all_zero():
    x = sparse.csr_array(X * (np.arange(40) < 20))
    model = create_regressor().partial_fit(x, Y)
    np.testing.assert_allclose(model.predict(X), model.predict(x), atol=1e-6)
    for _ in range(20):
        model.partial_fit(X, Y)
    assert model.score(X, Y) > 0.9


def test_model_of_a_dense_table_predicts_sparse_rows():
    model = create_regressor(max_iter=1).fit(X.toarray(), Y)
    np.testing.assert_array_equal(model.predict(X), model.predict(X.toarray()))
    with pytest.raises(TypeError, match="X is sparse"):
        model.partial_fit(X, Y)


@pytest.mark.slow
def test_matrix_is_never_made_dense():
    x = sparse.random_array((2000, 50_000), density=1e-4, rng=0, format="csr")
    tracemalloc.start()
    try:
        NetworkClassifier((2,), max_iter=1).fit(x, np.arange(2000) % 2).predict(x)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2000 * 50_000 * 4 / 10
