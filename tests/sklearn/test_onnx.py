"""The ONNX model of an estimator, from raw columns to predictions."""

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from hadamard.sklearn import NetworkClassifier, NetworkRegressor

pd = pytest.importorskip("pandas")
onnx = pytest.importorskip("onnx")
reference = pytest.importorskip("onnx.reference")

OPTIONS = {"hidden_layer_sizes": (6,), "max_iter": 2, "jit": False, "random_state": 0}


def create_table(row_count, spread):
    rng = np.random.default_rng(0)
    seconds = rng.integers(0, spread * 400 * 86_400, row_count)
    frame = pd.DataFrame(
        {
            "size": rng.normal(0, spread, row_count),
            "color": rng.choice(["red", "blue", "green"][: spread + 1], row_count),
            "shop": [f"shop {index}" for index in rng.integers(0, spread * 120, row_count)],
            "date": pd.Timestamp("2021-01-01") + pd.to_timedelta(seconds, "s"),
            "constant": float(spread),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.05)


TRAINING_TABLE, TEST_TABLE = create_table(600, spread=1), create_table(100, spread=2)
SIZE = TRAINING_TABLE["size"].fillna(0).to_numpy()
TEST_INPUTS = {
    "size": TEST_TABLE["size"].to_numpy(),
    "color": TEST_TABLE["color"].fillna("").to_numpy(object),
    "shop": TEST_TABLE["shop"].fillna("").to_numpy(object),
    "date": (TEST_TABLE["date"] - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
    "constant": TEST_TABLE["constant"].to_numpy(),
}


def run_exported_model(model, inputs, directory):
    path = str(directory / "model.onnx")
    model.export_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    return reference.ReferenceEvaluator(path).run(None, inputs)


@pytest.mark.parametrize(
    ("y", "loss"),
    [(50 * SIZE + 7, "squared_error"), (np.c_[SIZE, -SIZE], "huber"), (np.exp(SIZE), "poisson")],
)
def test_regressor_with_missing_unseen_and_extrapolated_values(y, loss, tmp_path):
    model = NetworkRegressor(loss=loss, n_estimators=2, **OPTIONS).fit(TRAINING_TABLE, y)
    [actual] = run_exported_model(model, TEST_INPUTS, tmp_path)
    np.testing.assert_allclose(actual, model.predict(TEST_TABLE), atol=1e-5 * y.std(), strict=True)


@pytest.mark.parametrize(
    "y", [np.where(SIZE > 0, "large", "small"), SIZE.round().astype(int), np.c_[SIZE > 0, SIZE > 1]]
)
def test_classifier_gives_labels_and_probabilities(y, tmp_path):
    model = NetworkClassifier(**OPTIONS).fit(TRAINING_TABLE, y)
    labels, probabilities = run_exported_model(model, TEST_INPUTS, tmp_path)
    assert labels.tolist() == model.predict(TEST_TABLE).tolist()
    np.testing.assert_allclose(probabilities, model.predict_proba(TEST_TABLE), atol=1e-5)


def test_multioutput_classifier_has_outputs_for_each_column(tmp_path):
    y = np.c_[np.where(SIZE > 0, "large", "small"), SIZE.round().astype(str)]
    model = NetworkClassifier(**OPTIONS).fit(TRAINING_TABLE, y)
    outputs = run_exported_model(model, TEST_INPUTS, tmp_path)
    assert np.column_stack(outputs[::2]).tolist() == model.predict(TEST_TABLE).tolist()
    for actual, expected in zip(outputs[1::2], model.predict_proba(TEST_TABLE), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("prepare", [True, False])
def test_numeric_array_is_one_input(prepare, tmp_path):
    x = np.c_[SIZE, np.cos(SIZE), np.ones_like(SIZE)]
    model = NetworkRegressor(prepare=prepare, **OPTIONS).fit(x, SIZE)
    [actual] = run_exported_model(model, {"input": 2 * x}, tmp_path)
    np.testing.assert_allclose(actual, model.predict(2 * x), atol=1e-5)


def test_unfitted_estimator_cannot_be_exported(tmp_path):
    with pytest.raises(NotFittedError):
        NetworkRegressor().export_onnx(tmp_path / "model.onnx")
