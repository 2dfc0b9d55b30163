"""SciPy sparse inputs give the results of the dense arrays."""

import tracemalloc

import numpy as np
import pytest

import hadamard as hd
from hadamard.inputs import loader
from tests.helpers import assert_close, assert_same_parameters

sparse = pytest.importorskip("scipy.sparse")

RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(300, 90)) * (RNG.random((300, 90)) < 0.1)
DENSE[3], DENSE[5, :32], DENSE[5, 32:], DENSE[:, 7] = 0, 1, 0, 0
X, LABELS = sparse.csr_array(DENSE), RNG.integers(3, size=300)


def create_network(layers=(90, 20, 3), **options):
    return hd.Network(layers, **{"dtype": "float64", "jit": False, "seed": 0} | options)


@pytest.mark.parametrize(
    ("layers", "batch_size", "standardize"), [([90, 131, 3], 270, False), ([90, 1], 64, True)]
)
def test_trains_like_dense(network_factory, layers, batch_size, standardize):
    nets = [
        create(layers, dtype="float64", standardize=standardize, l2=0.01)
        for create in (network_factory, create_network)
    ]
    for net, x in zip(nets, (X, DENSE), strict=True):
        net.fit(DENSE + 1, LABELS, epochs=0)  # a nonzero mean
        net.fit(x, LABELS, epochs=2, batch_size=batch_size, optimizer=hd.SGD(0.01))
    assert_close(nets[0].parameters, nets[1].parameters, 1e-11)
    assert_close(nets[0].predict(X), nets[1].predict(DENSE), 1e-11)


def test_streamed_blocks_and_thread_counts_change_no_result(monkeypatch):
    nets = [hd.Network([90, 20, 3], threads=count, seed=0) for count in (1, 3)]
    options = {"epochs": 2, "batch_size": 32, "sample_weight": np.arange(300)}
    nets[0].fit(X, LABELS, **options)
    monkeypatch.setattr(loader, "_SPARSE_BLOCK_BYTES", 50_000)
    nets[1].fit(X, LABELS, **options)
    assert_same_parameters(*nets)
    np.testing.assert_array_equal(nets[0].predict(X), nets[1].predict(X))


CALLS = {
    "classify": lambda net, x: net.classify(x[:1]),
    "scaled": lambda net, x: net.predict(x, layer="input_scaling"),
    "cost": lambda net, x: net.cost(x, LABELS),
    "step": lambda net, x: net.step(x, LABELS),
    "gradients": lambda net, x: net.gradients(x, LABELS),
    "per_sample": lambda net, x: net.gradients(x, LABELS, per_sample=True),
    "check_gradients": lambda net, x: hd.check_gradients(net, x[:9], LABELS[:9]) < 1e-6,
    "backpropagate": lambda net, x: net.backpropagate(x, LABELS)[0].delta,
    "jacobian": lambda net, x: net.jacobian(x),
    "diagnose": lambda net, x: net.diagnose(x, LABELS).layers[0].gradient_norm,
    "monitor": lambda net, x: net.fit(x, LABELS, epochs=2, monitor=True).learning_speeds,
    "lbfgs": lambda net, x: net.fit(x, LABELS, epochs=3, optimizer=hd.LBFGS()).loss,
    "validation": lambda net, x: net.fit(x, LABELS, epochs=2, validation=(x, LABELS)).loss,
    "fit_many": lambda net, x: hd.fit_many([net], x, LABELS, rows=[[4, 2]], epochs=2)[0].loss,
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_matches_dense(name):
    results = []
    for x in (X, DENSE):
        net = create_network(loss="cross_entropy", standardize=True)
        net.fit(DENSE, LABELS, epochs=1)
        result = CALLS[name](net, x)
        results.append(result if isinstance(result, dict) else np.asarray(result, float))
    assert_close(*results, 1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_row_stays_in_its_partition_in_either_format(dtype):
    net, y = create_network((90, 1), dtype=dtype, standardize=True), 1.7e9 + np.arange(300.0)
    options = {"epochs": 1, "validation": 0.2, "optimizer": hd.SGD(0)}
    expected = net.fit(X, y, **options).validation_loss
    assert net.fit(DENSE[::-1], y[::-1], **options).validation_loss == pytest.approx(expected)


@pytest.mark.parametrize(
    "name", ["csr_matrix", "csc_array", "coo_array", "dok_matrix", "lil_array"]
)
def test_each_format(name):
    net, counts = create_network(), np.round(DENSE).astype(np.int8)
    assert_close(net.predict(getattr(sparse, name)(counts)), net.predict(counts), 1e-12)


def test_unsorted_and_duplicate_entries_are_summed_in_a_copy():
    x = sparse.csr_array((np.int8([100, 2, 100]), [5, 1, 5], [0, 3]), shape=(1, 90))
    dense = np.zeros(90)
    dense[[1, 5]] = 2, 200
    net = create_network()
    assert_close(net.predict(x), net.predict(dense), 1e-12)
    assert_close(net.predict(sparse.coo_array(dense)), net.predict(dense), 1e-12)
    assert x.indices.tolist() == [5, 1, 5]
    assert_close(net.predict(sparse.csr_array((2, 90))), net.predict(np.zeros((2, 90))), 1e-12)


def test_standardization_scales_and_does_not_center():
    net = hd.Network(loss="cross_entropy", jit=False)
    net.fit(X, LABELS, epochs=1)
    assert not net.parameters["input_scaling.mean"].any()
    assert net.parameters["input_scaling.deviation"][0] == np.float32(np.abs(DENSE[:, 0]).max())
    assert not net.parameters["dense1.weight"][:, 7].any()
    for factor, is_scaled in ((1, False), (100, True)):
        net = create_network(loss="cross_entropy")
        net.fit(X * factor, LABELS, epochs=0)
        assert ("input_scaling.mean" in net.parameters) == is_scaled


def test_matrix_is_never_dense():
    x = sparse.random_array((4000, 50_000), density=2e-4, format="csr", rng=0)
    net, y = hd.Network([50_000, 2, 1], standardize=True), RNG.normal(size=4000)
    tracemalloc.start()
    net.fit(x, y, epochs=1, validation=0.1)
    net.predict(x)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100e6  # the dense matrix has 800 MB


def test_errors():
    net, invalid = create_network(), X.copy()
    invalid.data[invalid.indptr[5] + 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 5, column 2"):
        net.predict(invalid)
    with pytest.raises(ValueError, match="89 columns"):
        net.predict(X[:, 1:])
    with pytest.raises(TypeError, match=r"must be an hd\.Dense, not dropout1"):
        create_network([hd.Dropout(0.1), hd.Dense(90, 1)]).predict(X)
    for call in (
        lambda: net.pretrain(X),
        lambda: net.derivative(X, 0),
        lambda: net.fit(X, LABELS, optimizer=hd.LevenbergMarquardt()),
        lambda: net.fit(X, LABELS, jacobian=np.zeros((300, 3, 90))),
    ):
        with pytest.raises(TypeError, match="needs dense rows"):
            call()
