"""Training of both estimators: targets, weights, stopping criteria and argument validation."""

import functools
import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris
from sklearn.model_selection import train_test_split

import hadamard as hd
from hadamard.sklearn import NetworkClassifier, NetworkRegressor

pd = pytest.importorskip("pandas")

X, Y = load_iris(return_X_y=True)
CLASS_NAMES = np.array(["setosa", "versicolor", "virginica"])[Y]
# These tests cover the estimators' logic, so jit=False skips compilation.
create_classifier = functools.partial(NetworkClassifier, (16,), jit=False, random_state=0)
create_regressor = functools.partial(NetworkRegressor, (16,), jit=False, random_state=0)


@pytest.fixture
def backend_options(network_factory):
    """Estimator arguments for each backend that can be selected by name."""
    keywords = {name: value for name, value in network_factory.keywords.items() if name != "seed"}
    if not isinstance(keywords["backend"], str):
        pytest.skip("scikit-learn cannot clone a namespace")
    return {"hidden_layer_sizes": (8,), "random_state": 0, "learning_rate_init": 0.03, **keywords}


def test_string_labels_with_early_stopping(backend_options):
    model = NetworkClassifier(early_stopping=True, max_iter=15, **backend_options).fit(
        X, CLASS_NAMES
    )
    assert np.mean(model.predict(X) == CLASS_NAMES) > 0.9
    assert len(model.validation_loss_curve_) == model.n_iter_


def test_partial_fit_with_four_classes_and_a_batch_of_one(backend_options):
    model = NetworkClassifier(**backend_options).partial_fit(X[:9], ["b"] * 9, classes=list("dcba"))
    probabilities = model.predict_proba(X[:5])
    assert probabilities.shape == (5, 4)
    assert model.classes_.tolist() == list("abcd")
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


@pytest.mark.parametrize(
    ("estimator_class", "load_data", "min_score"),
    [
        (NetworkClassifier, load_iris, 0.9),
        (NetworkClassifier, load_breast_cancer, 0.94),
        (NetworkClassifier, load_digits, 0.95),
        (NetworkRegressor, load_diabetes, 0.3),
    ],
)
@pytest.mark.slow
def test_defaults_fit_small_datasets(estimator_class, load_data, min_score):
    x, x_test, y, y_test = train_test_split(*load_data(return_X_y=True), random_state=0)
    assert estimator_class(random_state=0).fit(x, y).score(x_test, y_test) > min_score


@pytest.mark.parametrize(
    "labels",
    [
        CLASS_NAMES.astype(object),
        CLASS_NAMES.tolist(),
        pd.Series(CLASS_NAMES, dtype="category"),
        pd.Series(CLASS_NAMES),
        pd.Series(Y, dtype="Int64"),
        Y.astype(object),
        (Y * 100 - 100).astype(np.int8),
        Y.astype(np.uint64) + 2**63,
        Y * 10.0,
        CLASS_NAMES[:, None],
    ],
)
def test_labels_of_any_type(labels):
    reference = create_classifier(max_iter=2).fit(X, Y)
    model = create_classifier(max_iter=2).fit(X, labels)
    np.testing.assert_array_equal(model.predict_proba(X), reference.predict_proba(X))
    assert model.predict(X).tolist() == np.unique(np.asarray(labels))[reference.predict(X)].tolist()


def test_multilabel_targets():
    y = np.median(X, axis=0) < X
    create_model = functools.partial(
        create_classifier, learning_rate="cosine", learning_rate_init=0.03
    )
    model = create_model().fit(X, y)
    assert model.predict(X).dtype == bool
    assert np.mean(model.predict(X) == y) > 0.95
    sparse_model = create_model().fit(X, sparse.csr_array(y))
    np.testing.assert_array_equal(sparse_model.predict_proba(X), model.predict_proba(X))
    assert create_classifier().partial_fit(X, y, classes=range(4)).predict_proba(X).shape == (
        150,
        4,
    )


@pytest.mark.slow
def test_multiclass_multioutput_targets():
    y = np.column_stack([CLASS_NAMES, np.where(X[:, 1] > 3, "wide", "narrow")])
    model = create_classifier(learning_rate_init=0.03).fit(X, y)
    assert np.mean(model.predict(X) == y) > 0.95
    assert model.score(X, y) == np.all(model.predict(X) == y, axis=1).mean()
    assert [array.shape for array in model.predict_log_proba(X)] == [(150, 3), (150, 2)]
    streamed_model = create_classifier().partial_fit(X[:3], y[:3], classes=model.classes_)
    assert [array.shape for array in streamed_model.predict_proba(X)] == [(150, 3), (150, 2)]


@pytest.mark.slow
def test_targets_with_different_magnitudes():
    y = X[:, :2] * [1e12, 1e-12]
    assert create_regressor(learning_rate_init=0.03).fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "poisson"])
@pytest.mark.slow
def test_non_default_regression_losses(loss):
    y = 1000 * X[:, 2]
    assert create_regressor(loss=loss, learning_rate_init=0.03).fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize("early_stopping", [False, True])
def test_class_and_sample_weights_set_predicted_probability(early_stopping):
    x, y = np.zeros((600, 1)), np.array(["rare", "common", "common", "common"] * 150)
    create_model = functools.partial(
        create_classifier, early_stopping=early_stopping, learning_rate_init=0.02, batch_size=200
    )
    for model, expected_probability in [
        (create_model().fit(x, y), 0.25),
        (create_model(class_weight="balanced").fit(x, y), 0.5),
        (create_model(class_weight={"rare": 9}).fit(x, y), 0.75),
        (create_model().fit(x, y, sample_weight=np.where(y == "rare", 9, 1)), 0.75),
    ]:
        assert model.predict_proba(x[:1])[0, 1] == pytest.approx(expected_probability, abs=0.03)


def test_explicit_validation_data_stops_training_at_its_best_epoch():
    y, y_val = X[:, 0], X[:, 0].mean() + 0.3 * (X[:, 0] - X[:, 0].mean())
    model = create_regressor(max_iter=100, n_iter_no_change=3).fit(X, y, X_val=X, y_val=y_val)
    assert model.n_iter_ == model.best_iter_ + 4 < 100
    loss = np.mean(np.square((model.predict(X) - y_val) / y.std())) / 2
    assert loss == pytest.approx(min(model.validation_loss_curve_), rel=1e-4)
    monitored_model = create_regressor(max_iter=30, early_stopping=False).fit(
        X, y, X_val=X, y_val=y_val
    )
    assert (len(monitored_model.validation_loss_curve_), monitored_model.best_iter_) == (30, None)


def test_tol_stops_training_at_convergence():
    assert create_classifier(max_iter=50, tol=10.0, n_iter_no_change=4).fit(X, Y).n_iter_ == 5


def test_warm_start_after_pickling_and_partial_fit_equal_single_fit():
    options = {"learning_rate": "constant", "weight_decay": 0.1}
    reference = create_classifier(max_iter=6, **options).fit(X, Y)
    warm_start_model = create_classifier(max_iter=3, warm_start=True, **options).fit(X, Y)
    warm_start_model = pickle.loads(pickle.dumps(warm_start_model)).fit(X, Y)
    streamed_model = create_classifier(**options)
    for _ in range(6):
        streamed_model.partial_fit(X, Y, classes=[0, 1, 2])
    for model in (warm_start_model, streamed_model):
        assert model.loss_curve_ == reference.loss_curve_
        np.testing.assert_array_equal(model.predict_proba(X), reference.predict_proba(X))


def test_warm_start_restarts_the_schedule():
    model = create_classifier(learning_rate="cosine", max_iter=5, warm_start=True).fit(X, Y)
    previous_loss = model.loss_
    assert model.fit(X, Y).loss_ < 0.9 * previous_loss


def test_warm_start_rejects_changed_architecture():
    model = create_classifier(max_iter=1, warm_start=True).fit(X, Y)
    with pytest.raises(ValueError, match="hidden_layer_sizes"):
        model.set_params(hidden_layer_sizes=(3,)).fit(X, Y)


def test_partial_fit_converges_on_single_rows():
    model = create_classifier(learning_rate_init=0.01)
    for row in np.random.default_rng(0).integers(0, 150, 400):
        model.partial_fit(X[[row]], Y[[row]], classes=[0, 1, 2])
    assert model.score(X, Y) > 0.85


def test_arguments_are_passed_to_network():
    options = {"batch_size": 50, "max_iter": 2, "dropout": 0.1, "prepare": False}
    model = create_classifier("logistic", solver="sgd", alpha=5.0, l2=0.1, l1=0.01, **options).fit(
        X, Y
    )
    net = hd.Network(
        [4, 16, 3],
        activation="sigmoid",
        loss="cross_entropy",
        dropout=0.1,
        l1=0.01,
        l2=0.2,
        jit=False,
        seed=model.network_.seed,
    )
    optimizer = hd.SGD(model.learning_rate_init, momentum=0.9, nesterov=True)
    assert net.fit(X, Y, epochs=2, batch_size=50, optimizer=optimizer).loss == model.loss_curve_
    np.testing.assert_array_equal(model.coefs_[0], net.parameters["dense1.weight"].T)
    np.testing.assert_array_equal(model.intercepts_[1], net.parameters["dense2.bias"])


@pytest.mark.parametrize(
    ("options", "fit_arguments", "message"),
    [
        ({"solver": "newton"}, {}, "solver must be one of"),
        ({"solver": "lbfgs", "dropout": 0.1}, {}, "dropout is 0.1"),
        ({"solver": "lbfgs"}, {"X_val": X, "y_val": Y}, "no early stopping"),
        ({"n_estimators": 0}, {}, "n_estimators"),
        ({"n_estimators": 2, "activation": "softmax"}, {}, "cannot be merged"),
        ({"max_fun": 0}, {}, "max_fun"),
        ({"power_t": -1}, {}, "power_t"),
        ({"early_stopping": True}, {"X": X[49:52], "y": Y[49:52]}, "too small"),
        ({"learning_rate": 0.01}, {}, "learning_rate must be one of"),
        ({"hidden_layer_sizes": (0,)}, {}, "hidden_layer_sizes"),
        ({"max_iter": 0}, {}, "max_iter"),
        ({"learning_rate_init": float("nan")}, {}, "learning_rate_init"),
        ({"validation_fraction": 1.0}, {}, "validation_fraction"),
        ({"activation": "swish"}, {}, "swish"),
        ({"class_weight": "equal"}, {}, "class_weight must be"),
        ({"class_weight": {0: -1}}, {}, "at least 0"),
        ({"class_weight": {"0": 2}}, {}, "not in class_weight"),
        ({}, {"sample_weight": np.zeros(150)}, "zero"),
        ({}, {"sample_weight": -np.ones(150)}, "Negative"),
        ({}, {"X_val": X}, "both X_val and y_val"),
        ({}, {"X_val": X[:, :2], "y_val": Y + 1}, "features|not among the classes"),
        ({}, {"y": Y[:5]}, "inconsistent numbers"),
        ({}, {"y": np.zeros(150)}, "one class"),
        ({}, {"y": X[:, 0]}, "continuous"),
        ({}, {"y": [None, *CLASS_NAMES[1:]]}, "missing values"),
        ({}, {"y": pd.Series([None, *CLASS_NAMES[1:]])}, "NaN|missing values"),
    ],
)
def test_invalid_fit_leaves_estimator_unchanged(options, fit_arguments, message):
    model = create_classifier(max_iter=1).fit(X, CLASS_NAMES)
    expected = model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(**{"X": X[:, :3], "y": Y, **fit_arguments})
    np.testing.assert_array_equal(model.predict(X), expected)


def test_partial_fit_rejects_unsupported_arguments():
    with pytest.raises(ValueError, match="first call"):
        create_classifier().partial_fit(X, Y)
    with pytest.raises(ValueError, match="balanced"):
        create_classifier(class_weight="balanced").partial_fit(X, Y, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="early_stopping"):
        create_regressor(early_stopping=True).partial_fit(X, Y)
    with pytest.raises(ValueError, match="n_estimators is 3"):
        create_regressor(n_estimators=3).partial_fit(X, Y)
    model = create_classifier().partial_fit(X[:100], Y[:100], classes=[0, 1])
    with pytest.raises(ValueError, match=r"labels \[2\], which are not among"):
        model.partial_fit(X, Y)
    with pytest.raises(ValueError, match="at the first call"):
        model.partial_fit(X, Y, classes=[0, 1, 2])
    assert model.n_iter_ == 1
