"""`fit` on an iterable of blocks."""

import threading
import tracemalloc

import numpy as np
import pytest

import hadamard as hd
from hadamard.inputs import blocks

RNG = np.random.default_rng(0)
X = RNG.normal(size=(201, 3))
Y, WEIGHTS = X[:, 0] - X[:, 1], RNG.uniform(0.5, 2, 201)


def split_arrays(length, *arrays):
    return [
        tuple(each[start : start + length] for each in arrays) for start in range(0, 201, length)
    ]


def create_network(**options):
    return hd.Network([3, 4, 1], **{"seed": 0, "jit": False} | options)


def assert_equal_parameters(first, second):
    np.testing.assert_equal(first.parameters, second.parameters)


@pytest.fixture
def short_buffers(monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_BUFFER_ROWS", 50)


@pytest.mark.usefixtures("short_buffers")
def test_unshuffled_blocks_equal_arrays(network_factory):
    """With batch norm, the last row must join the previous batch."""
    expected, actual = (network_factory([3, 4, 1], batch_norm=True) for _ in range(2))
    options = {"epochs": 2, "batch_size": 10, "shuffle": False, "validation": (X, Y)}
    expected_history = expected.fit(X, Y, **options)
    history = actual.fit(split_arrays(37, X, Y), **options)
    assert_equal_parameters(actual, expected)
    assert history.loss == pytest.approx(expected_history.loss)
    assert history.validation_loss == expected_history.validation_loss


def test_data_within_one_buffer_trains_as_in_memory():
    expected, actual = hd.Network(seed=0, jit=False), hd.Network(seed=0, jit=False)
    x, options = 1e9 + X, {"epochs": 2, "batch_size": 32, "metrics": ["r2"]}
    expected_history = expected.fit(x, Y, sample_weight=WEIGHTS, **options)
    history = actual.fit(split_arrays(1, x, Y, WEIGHTS), **options)
    assert_equal_parameters(actual, expected)
    assert history.metrics == expected_history.metrics


@pytest.mark.usefixtures("short_buffers")
def test_result_depends_on_neither_block_lengths_nor_reused_memory():
    def generate_blocks():
        x, y = np.empty((3, 3)), np.empty(3)
        yield X[:0], Y[:0]
        for x[:], y[:] in split_arrays(3, X, Y):
            yield x, y

    first, second = create_network(), create_network()
    first.fit(generate_blocks, epochs=2, batch_size=8)
    history = second.fit(split_arrays(120, X, Y), epochs=2, batch_size=8, metrics=["mae"])
    assert_equal_parameters(first, second)
    assert first.steps == 52
    assert history.metrics["mae"][-1] == pytest.approx(second.evaluate(X, Y)["mae"], rel=0.3)


def test_frames_are_matched_by_label():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abc"))
    first, second = create_network(), create_network()
    first.fit(frame, Y, epochs=1)
    second.fit([(frame[:100], Y[:100]), (frame[100:][list("cab")], Y[100:])], epochs=1)
    np.testing.assert_equal(second.predict(frame[list("bca")]), first.predict(frame))


def test_data_loader_is_accepted():
    data = pytest.importorskip("torch.utils.data")
    first, second = create_network(), create_network()
    first.fit(X, Y, epochs=2)
    second.fit(data.DataLoader(list(zip(X, Y, strict=True)), batch_size=16), epochs=2)
    assert_equal_parameters(first, second)


@pytest.mark.usefixtures("short_buffers")
def test_next_block_loads_during_training():
    last_block_requested = threading.Event()

    def generate_blocks():
        yield X[:60], Y[:60]
        last_block_requested.set()
        yield X[60:], Y[60:]

    def wait_for_loader(step):
        assert last_block_requested.wait(timeout=60)
        return 0.1

    create_network().fit(generate_blocks(), batch_size=10, optimizer=hd.SGD(wait_for_loader))


def test_memory_does_not_grow_with_the_data(monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_BUFFER_ROWS", 4096)
    net, x = hd.Network([3, 1]), np.tile(X, (10, 1))
    peaks = []
    for block_count in (20, 20, 400):
        tracemalloc.start()
        net.fit(((x, x[:, 0]) for _ in range(block_count)), metrics=["mae"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1] < 400 * x.nbytes / 4


BLOCKS = split_arrays(100, X, Y)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (iter(BLOCKS), {"epochs": 2}, "can be read once"),
        (lambda: iter(()), {}, "no rows"),
        (lambda: [X], {}, r"block 0 of x: A block must be \(x, y\)"),
        ([*BLOCKS, (X[:, :2], Y)], {}, "block 3 of x: x has 2 columns"),
        ([*BLOCKS, (X, Y * np.nan)], {}, "block 3 of x: y contains NaN"),
        ([*BLOCKS, (X, Y, WEIGHTS)], {}, "block 3 of x: Its row shapes"),
        ([(X, Y, WEIGHTS[:5])], {}, "sample_weight has 5"),
        (BLOCKS, {"validation": 0.1}, "A fraction as validation needs all rows"),
        (BLOCKS, {"optimizer": hd.LBFGS()}, "LBFGS needs all rows"),
        (BLOCKS, {"optimizer": hd.Adam(hd.Cosine(0.1))}, "A schedule without steps"),
    ],
)
def test_invalid_call_changes_nothing(source, options, message):
    net = create_network()
    with pytest.raises((TypeError, ValueError), match=message):
        net.fit(source, **options)
    assert net.steps == 0


def test_source_that_calls_the_network_raises_instead_of_blocking():
    net = create_network()
    with pytest.raises(RuntimeError, match=r"net\.copy"):
        net.fit((X, net.predict(X)) for _ in range(2))
    assert net.predict(X).shape == (201, 1)
