"""A frame's columns are matched by label, whatever the labels' type."""

import numpy as np
import pytest

import hadamard as hd

pd = pytest.importorskip("pandas")

X = np.random.default_rng(0).normal(size=(20, 3))
LABELS = {
    "default": pd.RangeIndex(3),
    "floats": [400.5, 410.0, 420.25],
    "mixed": ["mass", 7, ("a", 1)],
    "multi-index": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "dates": pd.date_range("2020-01-01", periods=3),
}


def train_network(x, y):
    net = hd.Network([3, 4, 3], jit=False, seed=0)
    net.fit(x, y, epochs=1)
    return net


@pytest.mark.parametrize("label_type", LABELS)
def test_reordered_columns_give_the_same_results_after_loading(label_type, tmp_path):
    frame = pd.DataFrame(X, columns=LABELS[label_type])
    train_network(frame, -frame).save(tmp_path / "net")
    net, reordered = hd.load(tmp_path / "net"), frame.iloc[:, [2, 0, 1]]
    np.testing.assert_array_equal(net.predict(reordered), net.predict(X))
    np.testing.assert_array_equal(net.predict(reordered.iloc[4]), net.predict(X[4]))
    assert net.cost(reordered, -reordered) == net.cost(X, -X)
    with pytest.raises(ValueError, match="lacks columns"):
        net.predict(frame.iloc[:, :2])


def test_pyarrow_table_is_matched_by_name():
    table = pytest.importorskip("pyarrow").table(dict(zip("abc", X.T, strict=True)))
    net, reordered = train_network(table, table), table.select(["c", "a", "b"])
    np.testing.assert_array_equal(net.predict(reordered), net.predict(X))
    assert net.cost(reordered, reordered) == net.cost(X, X)


def test_default_labels_are_matched_to_names_by_position():
    numbered, named = pd.DataFrame(X), pd.DataFrame(X, columns=list("abc"))
    for training_frame, inference_frame in ((numbered, named), (named, numbered)):
        net = train_network(training_frame, X)
        np.testing.assert_array_equal(net.predict(inference_frame), net.predict(X))


def test_series_with_unrelated_integer_index_is_one_row():
    net = train_network(pd.DataFrame(X, columns=list("abc")), X)
    np.testing.assert_array_equal(net.predict(pd.Series(X[0], [5, 6, 7])), net.predict(X[0]))


def fit_on_frame(*frames):
    net = hd.Network([frames[0].shape[1], 1], seed=0)
    for frame in frames:
        net.fit(frame, np.linspace(0, 1, len(frame)), epochs=1)
    return net


VALUES = np.random.default_rng(5).normal(size=(6, 3))


def test_names_replace_default_labels():
    named = pd.DataFrame(VALUES, columns=list("abc"))
    net = fit_on_frame(pd.DataFrame(VALUES), named)
    np.testing.assert_array_equal(net.predict(named[list("cba")]), net.predict(VALUES))


def test_frames_with_default_labels_must_have_equal_widths():
    with pytest.raises(ValueError, match="x has 4 columns"):
        fit_on_frame(pd.DataFrame(VALUES)).predict(pd.DataFrame(np.c_[np.ones(6), VALUES]))


def test_duplicate_default_labels_are_matched_by_position():
    frame = pd.concat([pd.DataFrame(VALUES[:, :2]), pd.DataFrame(VALUES[:, 2])], axis=1)
    net = fit_on_frame(frame)
    np.testing.assert_array_equal(net.predict(frame), net.predict(VALUES))


def test_integer_label_matches_its_string():
    frames = pd.DataFrame(VALUES), pd.DataFrame(VALUES, columns=["0", "1", "2"])
    for training_frame, inference_frame in (frames, frames[::-1]):
        net = fit_on_frame(training_frame)
        np.testing.assert_array_equal(
            net.predict(inference_frame.iloc[:, ::-1]), net.predict(VALUES)
        )


def test_series_that_could_be_a_row_or_a_column_is_rejected():
    frame = pd.DataFrame(VALUES, columns=[10, 20, 30])
    net = fit_on_frame(frame[[20]])
    assert net.predict(frame[20]).shape == (6, 1)
    with pytest.raises(ValueError, match="could be a row or a column"):
        net.predict(frame.iloc[0])
