"""`fit(checkpoint=...)`."""

import signal

import numpy as np
import pytest

import hadamard as hd
from hadamard.backend import DirectBackend

X = np.random.default_rng(0).normal(size=(90, 3))
Y = X[:, 0] * X[:, 1]
SCALED_LOSS = hd.Loss(
    "scaled", lambda xp, a, y, k: k * xp.sum((a - y) ** 2, axis=1), parameters={"k": 1}
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(autouse=True)
def _handle_sigint():
    """A shell's background job starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def sigterm_handler():
    """Replaces the default action, which would end the tests. Yields the signals that arrive."""
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, previous)


def create_network(**options):
    return hd.Network(**{"layers": [3, 5, 1], "seed": 0, "jit": False} | options)


def interrupt_after(epoch_count):
    def raise_sigint(net, history):
        if len(history.loss) == epoch_count:
            signal.raise_signal(signal.SIGINT)

    return raise_sigint


def test_more_epochs_continue_to_the_same_bits(network_factory, path):
    expected, first, second = (network_factory([3, 5, 1], dropout=0.2) for _ in range(3))
    expected_history = expected.fit(X, Y, epochs=4, batch_size=16)
    first.fit(X, Y, epochs=2, batch_size=16, checkpoint=path)
    assert second.fit(X, Y, epochs=4, batch_size=16, checkpoint=path) == expected_history
    np.testing.assert_equal(second.parameters, expected.parameters)
    np.testing.assert_equal(hd.load(path).parameters, expected.parameters)


CONSTRAINT = hd.Constraint(lambda xp, x, u: u.derivative(0), lambda rng: rng.normal(size=(8, 3)))
CASES = {
    "default epochs": ({"layers": None}, {"epochs": None, "batch_size": 1}),
    "schedule": ({}, {"optimizer": hd.Adam(hd.WarmUp(hd.Cosine(0.1), 3)), "ema": 0.9}),
    "user schedule": ({}, {"optimizer": hd.SGD(lambda step: 0.1 / (1 + step))}),
    "patience": (
        {"batch_norm": True},
        {"optimizer": hd.Adam(0.5), "validation": 0.3, "patience": 3, "metrics": ["r2"]},
    ),
    "loss schedule": ({"loss": SCALED_LOSS}, {"loss_parameters": {"k": hd.Cosine(2)}}),
    "constraint": ({}, {"constraints": [CONSTRAINT], "monitor": True}),
    "lbfgs": ({}, {"optimizer": hd.LBFGS(), "batch_size": None, "sample_weight": X[:, 0] ** 2}),
    "soap": ({}, {"optimizer": hd.SOAP(precondition_frequency=4), "validation": (X, Y)}),
}


@pytest.mark.parametrize(("arguments", "options"), CASES.values(), ids=CASES)
def test_same_call_resumes_after_ctrl_c(path, arguments, options, monkeypatch):
    monkeypatch.setattr("hadamard.training.fit_plan._FIRST_FIT_UPDATES", 1000)
    options = {"epochs": 12, "batch_size": 16} | options
    first = create_network(**arguments, seed=None)
    with pytest.raises(KeyboardInterrupt):
        first.fit(X, Y, **options, checkpoint=path, callback=interrupt_after(3))
    expected = create_network(**arguments, seed=first.seed)
    expected_history = expected.fit(X, Y, **options)
    for net in (create_network(**arguments, seed=None), first):  # the second finds it complete
        history = net.fit(X, Y, **options, checkpoint=path)
        assert history.to_dict() == expected_history.to_dict()
        assert (history.best_epoch, net.steps) == (expected_history.best_epoch, expected.steps)
        np.testing.assert_equal(net.parameters, expected.parameters)
    np.testing.assert_equal(hd.load(path, custom=[SCALED_LOSS]).parameters, expected.parameters)


def test_sigterm_saves_within_an_epoch_and_is_then_delivered(path, sigterm_handler, monkeypatch):
    monkeypatch.setattr(DirectBackend, "max_chunk_multiply_adds", 1)
    terminating_steps = {8}

    def compute_lr(step):
        if step in terminating_steps:
            terminating_steps.clear()
            signal.raise_signal(signal.SIGTERM)
        return 0.1

    options = {"epochs": 3, "batch_size": 16, "optimizer": hd.SGD(compute_lr)}
    with pytest.raises(InterruptedError, match="SIGTERM"):
        create_network().fit(X, Y, **options, checkpoint=path)
    assert (sigterm_handler, hd.load(path).steps) == ([signal.SIGTERM], 9)
    net, expected = create_network(), create_network()
    assert net.fit(X, Y, **options, checkpoint=path) == expected.fit(X, Y, **options)
    np.testing.assert_equal(net.parameters, expected.parameters)


def test_blocks_resume_at_the_start_of_an_epoch(path, monkeypatch):
    monkeypatch.setattr("hadamard.inputs.blocks._MAX_BUFFER_ROWS", 32)
    failures = iter([False, False, True])

    def generate_blocks():
        yield X[:70], Y[:70]
        if next(failures, False):
            raise ConnectionError
        yield X[70:], Y[70:]

    net, expected, options = create_network(), create_network(), {"epochs": 4, "batch_size": 16}
    with pytest.raises(ConnectionError):
        net.fit(generate_blocks, **options, checkpoint=path)
    assert (net.steps, hd.load(path).steps) == (16, 12)
    history = net.fit(generate_blocks, **options, checkpoint=path)
    assert history == expected.fit(generate_blocks, **options)
    np.testing.assert_equal(net.parameters, expected.parameters)


def test_fit_many_resumes_each_network(tmp_path):
    paths = [tmp_path / f"{seed}.safetensors" for seed in range(2)]
    expected, first, second = ([create_network(seed=seed) for seed in range(2)] for _ in range(3))
    options = {"epochs": 5, "rows": [None, range(40)], "validation": 0.2}
    with pytest.raises(KeyboardInterrupt):
        hd.fit_many(first, X, Y, **options, checkpoint=paths, callback=interrupt_after(2))
    assert all(0 < hd.load(path).steps < 5 for path in paths)
    histories = hd.fit_many(second, X, Y, **options, checkpoint=paths)
    assert histories == hd.fit_many(expected, X, Y, **options)
    with pytest.raises(ValueError, match="a different path for each"):
        hd.fit_many(first, X, Y, checkpoint=[paths[0]] * 2)


@pytest.mark.parametrize(
    ("arguments", "options", "difference"),
    [
        ({"layers": [3, 6, 1]}, {}, "architecture"),
        ({"activation": "tanh"}, {}, "architecture"),
        ({"l2": 0.1}, {}, "architecture"),
        ({"dtype": "float64"}, {}, "dtype"),
        ({"seed": 1}, {}, "seed"),
        ({"standardize": True}, {}, "standardize"),
        ({}, {"x": X[::-1]}, "data"),
        ({}, {"y": np.where(np.arange(90) == 50, 0, Y)}, "data"),
        ({}, {"batch_size": 8}, "batch_size"),
        ({}, {"optimizer": hd.Adam(0.002)}, "optimizer"),
        ({}, {"validation": (X, -Y)}, "validation"),
        ({}, {"sample_weight": [2] * 90}, "sample_weight"),
    ],
)
def test_file_of_another_call_is_an_error_and_is_kept(path, arguments, options, difference):
    call = {"x": X, "y": Y, "optimizer": hd.Adam(), "validation": (X, Y), "checkpoint": path}
    create_network().fit(**call, epochs=1)
    content, net = path.read_bytes(), create_network(**arguments)
    with pytest.raises(ValueError, match=f"with another {difference}[.]"):
        net.fit(**call | options, epochs=2)
    assert (path.read_bytes(), net.steps) == (content, 0)


def test_other_files_are_kept(path):
    net = create_network()
    net.save(path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        net.fit(X, Y, checkpoint=path)
    path.write_text("notes")
    with pytest.raises(ValueError, match="not a saved network"):
        net.fit(X, Y, checkpoint=path)
    with pytest.raises(FileNotFoundError):
        net.fit(X, Y, checkpoint=path.with_name("missing") / "run")
    assert (path.read_text(), net.steps) == ("notes", 0)
