"""Incremental training with `partial_fit`, on batches of any order and size."""

import numpy as np
import pytest
from sklearn.neural_network import MLPRegressor
from sklearn.utils import _safe_indexing

from hadamard.sklearn import NetworkClassifier, NetworkRegressor, TablePreparation
from hadamard.sklearn.histogram import Histogram
from hadamard.sklearn.weights import INPUT_WEIGHT, transfer_input_layer

pd = pytest.importorskip("pandas")


def create_data(row_count):
    rng = np.random.default_rng(4)
    pressure, line_indices = rng.normal(1e5, 20, row_count), rng.integers(0, 6, row_count)
    frame = pd.DataFrame(
        {"pressure": pressure, "line": [f"line {index}" for index in line_indices]}
    )
    return frame, 1e-4 * ((pressure - 1e5) / 10 + line_indices % 3)


def train_in_batches(model, frame, y, batch_size, **arguments):
    for start in range(0, len(y), batch_size):
        batch = slice(start, start + batch_size)
        model.partial_fit(frame[batch], y[batch], **arguments)
    return model


@pytest.mark.parametrize("batch_size", [1, 7, 150])
def test_partial_fit_converges_for_any_batch_size(batch_size):
    frame, y = create_data(1000)
    model = train_in_batches(NetworkRegressor(jit=False, random_state=0), frame, y, batch_size)
    assert model.score(frame, y) > 0.85


def train_in_sorted_batches(model, x, y, sort_keys):
    row_indices = sort_keys.argsort().to_numpy()
    for _ in range(6):
        train_in_batches(model, _safe_indexing(x, row_indices), y[row_indices], 100)
    return model


def test_partial_fit_converges_on_batches_sorted_by_category():
    frame, y = create_data(1200)
    model = NetworkRegressor(jit=False, random_state=0)
    assert train_in_sorted_batches(model, frame, y, frame["line"]).score(frame, y) > 0.9


def test_partial_fit_outperforms_prescaled_mlp_on_batches_sorted_by_value():
    """Both models are biased toward their last batches. The MLP's scaling is fitted on all rows."""
    frame, y = create_data(1200)
    x, scaled_y = TablePreparation(ramps=0).fit_transform(frame), (y - y.mean()) / y.std()
    baseline = train_in_sorted_batches(MLPRegressor(random_state=0), x, scaled_y, frame["pressure"])
    model = NetworkRegressor(jit=False, random_state=0)
    train_in_sorted_batches(model, frame, y, frame["pressure"])
    assert model.score(frame, y) > baseline.score(x, scaled_y) > 0
    assert train_in_batches(model, frame, y, 100).score(frame, y) > 0.9


@pytest.mark.parametrize("first_cell", [None, "?", "3"])
def test_column_type_is_updated_by_later_batches(first_cell):
    frame, _ = create_data(600)
    labels = frame["line"].isin(["line 1", "line 4"]).to_numpy()
    model = NetworkClassifier(jit=False, random_state=0)
    model.partial_fit(frame[:1].assign(line=first_cell), labels[:1], classes=[False, True])
    assert train_in_batches(model, frame, labels, 20).score(frame, labels) > 0.99


def test_first_batch_may_have_one_row_without_preparation():
    x = np.random.default_rng(5).normal(size=(800, 3))
    model = NetworkRegressor(prepare=False, jit=False, random_state=0).partial_fit(x[:1], x[:1, 0])
    assert train_in_batches(model, x, x[:, 0], 20).score(x, x[:, 0]) > 0.9


def test_identifier_is_dropped_when_detected_in_later_batch():
    frame, y = create_data(300)
    frame["ticket"] = [f"T{index}" for index in range(300)]
    with pytest.warns(UserWarning, match="identifiers.*'ticket'") as warning_records:
        model = train_in_batches(NetworkRegressor(jit=False), frame, y, 30)
    assert (len(warning_records), model.preparation_.ignored_columns_) == (1, ["ticket"])


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.slow
def test_target_rescaling_preserves_predictions(loss):
    x = np.linspace(1, 2, 200)[:, None]
    model = NetworkRegressor(loss=loss, jit=False, random_state=0).fit(x, x[:, 0])
    expected, scale = model.predict(x), model.target_scale_
    model.set_params(learning_rate_init=1e-12).partial_fit(x, 50 * x[:, 0])
    assert model.target_scale_ > 10 * scale
    np.testing.assert_allclose(model.predict(x), expected, rtol=1e-4)


def test_transferred_layer_computes_the_same_function():
    frame, _ = create_data(2000)
    first_batch = frame[frame["line"] != "line 0"][:100]
    previous = TablePreparation().fit(first_batch)
    current = previous._add_batch(frame)
    weight = np.random.default_rng(6).normal(size=(4, len(previous.get_feature_names_out())))
    parameters = transfer_input_layer(
        {INPUT_WEIGHT: weight, "dense1.bias": np.zeros(4)}, previous, current
    )
    assert parameters[INPUT_WEIGHT].shape[1] > weight.shape[1]
    expected = previous.transform(frame) @ weight.T
    actual = current.transform(frame) @ parameters[INPUT_WEIGHT].T + parameters["dense1.bias"]
    assert np.std(actual - expected) < 0.03 * np.std(expected)


def test_compressed_histogram_preserves_quantiles_and_extremes():
    numbers = np.random.default_rng(7).lognormal(size=20_000)
    histogram = Histogram.from_numbers(np.empty(0))
    for batch in np.split(numbers, 200):
        histogram = histogram.merge(Histogram.from_numbers(batch)).compress()
    fractions = [0, 0.1, 0.5, 0.9, 1]
    assert len(histogram.values) <= 1024
    np.testing.assert_allclose(
        histogram.compute_quantiles(fractions), np.quantile(numbers, fractions), rtol=0.02
    )
