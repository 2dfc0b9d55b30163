"""Behavior that depends on the operating system or CPU: linking, threads, memory and files.

`make test-platforms` runs this file under emulators, so it may use only the required dependencies.
"""

import pickle
import stat

import numpy as np
import pytest

import hadamard as hd
from hadamard.utils.system import count_usable_cores, get_memory_limit
from tests.numpy_backend.shapes import FIXED_CASES, collect_outputs, generate_data

X = np.random.default_rng(0).standard_normal((512, 4))
LABELS = (X[:, 0] > X[:, 1]).astype(int)


def create_classifier(seed=0):
    return hd.Network([4, 16, 2], loss="cross_entropy", seed=seed)


@pytest.mark.parametrize(("arguments", "row_count", "batch_size"), FIXED_CASES)
def test_kernels_match_the_equations_on_any_thread_count(arguments, row_count, batch_size):
    x, y = generate_data(arguments, row_count)
    expected, single_threaded, multithreaded = (
        collect_outputs(hd.Network(**arguments, **options, seed=0), x, y, batch_size, hd.SGD(0.01))
        for options in ({"jit": False}, {"threads": 1}, {"threads": 3})
    )
    np.testing.assert_allclose(single_threaded, expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(multithreaded, single_threaded)


def test_fit_many_matches_fit():
    nets, expected = [create_classifier(seed) for seed in range(3)], create_classifier(2)
    hd.fit_many(nets, X, LABELS, epochs=20, optimizer=hd.Adam(0.02))
    expected.fit(X, LABELS, epochs=20, optimizer=hd.Adam(0.02))
    assert np.mean(expected.classify(X) == LABELS) > 0.95
    np.testing.assert_array_equal(nets[2].predict(X), expected.predict(X))


def test_saved_file_is_replaced_unless_read_only(tmp_path):
    path, net = tmp_path / "network.safetensors", create_classifier()
    create_classifier(1).save(path)
    loaded = hd.load(path)  # Windows cannot replace a file that is still open
    net.save(path)
    path.chmod(stat.S_IREAD)
    with pytest.raises(PermissionError):
        loaded.save(path)
    assert list(tmp_path.iterdir()) == [path]
    for copy in (hd.load(path), pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(copy.predict(X), net.predict(X))


def test_resource_limits_are_detected():
    assert count_usable_cores() >= 1
    assert 1 << 26 < get_memory_limit() < 1 << 50
    with pytest.raises(ValueError, match="GB"):
        hd.Network([10**7, 10**7, 1])
