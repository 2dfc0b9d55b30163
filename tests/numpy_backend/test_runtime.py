import weakref

import numpy as np
import pytest

import hadamard as hd
from hadamard.program import Field, Outputs, Program
from hadamard.utils import system
from hadamard_numpy.jit import get_jit
from hadamard_numpy.target import get_host_target
from hadamard_numpy.thread_pool import THREAD_POOL
from tests.numpy_backend.shapes import (
    FIXED_CASES,
    collect_outputs,
    generate_data,
    generate_random_case,
)


@pytest.mark.parametrize(
    ("arguments", "row_count", "batch_size"), [*FIXED_CASES, generate_random_case(0)]
)
def test_results_are_bitwise_equal_for_any_thread_count(arguments, row_count, batch_size):
    x, y = generate_data(arguments, row_count)
    single_threaded, *multithreaded = (
        collect_outputs(hd.Network(**arguments, seed=0, threads=thread_count), x, y, batch_size)
        for thread_count in (1, 2, 3, 7, 64)
    )
    for actual in multithreaded:
        np.testing.assert_array_equal(actual, single_threaded)


def test_launch_completes_if_no_worker_wakes(monkeypatch):
    arguments, row_count, batch_size = FIXED_CASES[0]
    x, y = generate_data(arguments, row_count)
    expected = collect_outputs(hd.Network(**arguments, seed=0, threads=1), x, y, batch_size)
    monkeypatch.setattr(THREAD_POOL, "submit_request", lambda request, worker_count: None)
    actual = collect_outputs(hd.Network(**arguments, seed=0, threads=4), x, y, batch_size)
    np.testing.assert_array_equal(actual, expected)


def test_new_lr_seed_or_row_count_does_not_recompile():
    x, y = np.ones((9_000, 4), np.float32), np.ones(9_000, np.float32)

    def count_compilations(seed, lr, row_count):
        net = hd.Network([4, 21, 1], seed=seed, dropout=0.1)
        net.fit(x[:row_count], y[:row_count], epochs=1, optimizer=hd.Adam(lr))
        net.step(x[: row_count % 200], y[: row_count % 200])
        net.predict(x[:row_count])
        return get_jit(get_host_target()).compilation_count

    assert (
        count_compilations(0, 0.1, 301)
        == count_compilations(1, 0.01, 7)
        == count_compilations(2, 0.02, 8_999)
    )


def test_deeper_network_reuses_cached_kernels():
    def count_compilations(depth):
        hd.Network([23] * depth).step(np.ones((5, 23), np.float32), np.ones((5, 23), np.float32))
        return get_jit(get_host_target()).compilation_count

    assert count_compilations(5) == count_compilations(40)


def test_floating_point_mode_is_restored():
    hd.Network([2, 2]).predict(np.ones((1, 2)))
    assert np.finfo(np.float32).tiny / np.float32(4) > 0


@pytest.mark.parametrize(
    ("cgroup_file", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        (
            "3:cpu,cpuacct:/a",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cgroup_cpu_quota_is_parsed(tmp_path, cgroup_file, files, expected):
    for name, text in {"cgroup_file": cgroup_file, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.read_cpu_quota(tmp_path / "cgroup_file", tmp_path) == expected


def test_unclaimed_work_request_releases_input_arrays(monkeypatch):
    queued_requests = []
    monkeypatch.setattr(
        THREAD_POOL, "submit_request", lambda request, _: queued_requests.append(request)
    )
    x = np.ones((50, 4), np.float32)
    x_reference = weakref.ref(x)
    hd.Network([4, 2], threads=2).predict(x)
    del x
    assert queued_requests and x_reference() is None


@pytest.mark.parametrize("row_indices", [np.array([3, 1], np.uint32), np.array([3, 0, 1, 0])[::2]])
def test_row_indices_of_another_layout_are_refused(row_indices):
    def copy_rows(xp, state, batch, scalars):
        return Outputs(rows={"x": batch["x"]})

    batch, scalars = ((Field(name, (), "float32"),) for name in ("x", "rows"))
    backend = hd.Network([1, 1])._engine.backend
    loop = backend.compile(Program(copy_rows, "float32", (), batch, scalars, 2))
    with pytest.raises(TypeError, match="contiguous int64"):
        loop(backend.store({}), [np.arange(4, dtype=np.float32)], row_indices, np.array([[2.0]]))


@pytest.mark.parametrize("row_count", [1_000, 300_000])
def test_outputs_are_contiguous_writable_and_independent(row_count):
    net, x = hd.Network([1, 3], seed=0), np.arange(row_count, dtype=np.float32)[:, None]
    first, second = net.predict(x), net.predict(-x)
    assert first.flags.c_contiguous
    assert first.flags.writeable
    np.testing.assert_array_equal(first, -second)
