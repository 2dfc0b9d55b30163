import numpy as np
import pytest

import hadamard as hd

neural_network = pytest.importorskip("sklearn.neural_network")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(60, 4))
OPTIONS = {"hidden_layer_sizes": (7, 5), "max_iter": 5, "random_state": 0}


@pytest.mark.parametrize(
    ("arguments", "y"),
    [
        ({"activation": "relu"}, X[:, 0]),
        ({"activation": "logistic"}, X[:, :2]),
        ({"activation": "identity", "loss": "poisson"}, np.arange(60) % 4),
        ({"hidden_layer_sizes": ()}, X[:, 0]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_regressor_predicts_the_same(arguments, y, dtype):
    x = X.astype(dtype)
    mlp = neural_network.MLPRegressor(**OPTIONS | arguments).fit(x, y)
    net = hd.from_sklearn(mlp, jit=False)
    assert net.dtype == dtype
    np.testing.assert_allclose(net.predict(x), mlp.predict(x).reshape(60, -1), 1e-6, 1e-6)


@pytest.mark.parametrize("class_count", [2, 3])
def test_classifier_predicts_the_same(class_count):
    y = np.array(["c", "a", "b"])[np.arange(60) % class_count]
    mlp = neural_network.MLPClassifier(activation="tanh", **OPTIONS).fit(X, y)
    net = hd.from_sklearn(mlp)
    outputs = net.predict(X)
    np.testing.assert_allclose(outputs, mlp.predict_proba(X)[:, -outputs.shape[1] :], atol=1e-12)
    assert np.array_equal(mlp.classes_[net.classify(X)], mlp.predict(X))


def test_columns_are_matched_by_label():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    mlp = neural_network.MLPRegressor(**OPTIONS).fit(frame, X[:, 0])
    outputs = hd.from_sklearn(mlp, jit=False).predict(frame[list("dcba")])
    np.testing.assert_allclose(outputs[:, 0], mlp.predict(frame), atol=1e-12)


def test_invalid_arguments_are_named():
    mlp = neural_network.MLPRegressor(**OPTIONS)
    with pytest.raises(ValueError, match="not fitted"):
        hd.from_sklearn(mlp)
    with pytest.raises(TypeError, match=r"not a builtins\.list"):
        hd.from_sklearn([mlp])
    with pytest.raises(TypeError, match="activation is read from the converted model"):
        hd.from_sklearn(mlp.fit(X, X[:, 0]), activation="tanh")
