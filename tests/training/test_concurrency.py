"""The NumPy backend with concurrent threads and processes."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import hadamard as hd
from tests.helpers import (
    assert_same_parameters,
    collect_state,
    flatten_parameters,
    generate_regression_data,
)

WIDTHS = [40, 200, 70, 1]
X, Y = generate_regression_data(1000, 40)


def train_network(threads, seed=0, batch_size=256, **arguments):
    net = hd.Network(WIDTHS, threads=threads, seed=seed, **arguments)
    net.fit(X, Y, epochs=2, batch_size=batch_size, clip_norm=1.0 if arguments else None)
    return net


@pytest.mark.parametrize(
    "arguments",
    [{}, {"batch_norm": True, "dropout": 0.1, "l2": 0.01}, {"batch_size": None}],
    ids=["plain", "many stages", "full batch"],
)
def test_results_are_bitwise_independent_of_thread_count(arguments):
    expected_net = train_network(1, **arguments)
    for threads in (2, 3, 7, None):
        net = train_network(threads, **arguments)
        assert collect_state(net) == collect_state(expected_net)
        assert (net.predict(X) == expected_net.predict(X)).all()
        assert net.cost(X, Y) == expected_net.cost(X, Y)


def test_separate_networks_train_concurrently():
    with ThreadPoolExecutor(4) as pool:
        nets = list(pool.map(train_network, [2] * 8, range(8)))
    for seed, net in enumerate(nets):
        assert_same_parameters(net, train_network(1, seed))


@pytest.mark.parametrize("methods", [("step", "fit"), ("step", "step"), ("fit", "fit")])
def test_calls_on_one_network_are_serialized(network_factory, methods):
    x, y = generate_regression_data()
    net, expected_net = network_factory([3, 1]), network_factory([3, 1])
    if net.backend == "jax" and len(set(methods)) > 1:
        pytest.skip("on JAX, step pads its batch, and so rounds differently from fit")

    def run_update(network, method):
        if method == "step":
            network.step(x, y)
        else:
            network.fit(x, y, epochs=1, batch_size=None)

    expected_states = [flatten_parameters(expected_net)]
    for _ in range(60):
        run_update(expected_net, methods[0])
        expected_states.append(flatten_parameters(expected_net))

    def use_network(index):
        # All updates are identical, so their order does not affect the result.
        run_update(net, methods[index % 2])
        net.predict(x)
        return flatten_parameters(net)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            observed_states = list(pool.map(use_network, range(60)))
    finally:
        sys.setswitchinterval(interval)
    assert_same_parameters(net, expected_net)
    assert {state.tobytes() for state in observed_states} <= {
        state.tobytes() for state in expected_states
    }


PRELUDE = f"""
import os, threading, time
import numpy as np
import hadamard as hd

x = np.random.default_rng(0).standard_normal((20_000, 40), np.float32)

def train_epoch(net):
    net.fit(x, x[:, 0], epochs=1, batch_size=256)
    return net.parameters["dense1.weight"].tobytes()

def create_network(threads=None):
    return hd.Network({WIDTHS}, threads=threads, seed=0)

def count_workers():
    return threading.active_count() - 1
"""


def run_script(script, **variables):
    """Run `script` in a new process with warnings as errors, and return its stdout tokens."""
    environment = {
        name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")
    }
    command = [sys.executable, "-W", "error", "-c", PRELUDE + textwrap.dedent(script)]
    process = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, timeout=300
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.split()


def test_idle_workers_sleep_and_forked_child_continues_training():
    script = """
        import signal
        net = create_network(threads=3)
        train_epoch(net)
        time.sleep(0.05)
        start = time.process_time()
        time.sleep(0.3)
        print(count_workers(), time.process_time() - start < 0.01, flush=True)

        reader, writer = os.pipe()
        if not (child := os.fork()):
            signal.alarm(200)
            os.write(writer, train_epoch(net) + train_epoch(create_network(threads=2)))
            os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            actual = pipe.read()
            expected = train_epoch(net) + train_epoch(create_network())
            print(actual == expected, os.wait()[1])
    """
    # BLAS threads spin after they start, which would add to the process time.
    assert run_script(script, OMP_NUM_THREADS="1") == ["2", "True", "True", "0"]


@pytest.mark.slow
def test_default_thread_count_respects_blas_and_affinity_limits():
    if len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("requires at least 2 cores")
    script = f"""
        import threadpoolctl
        with threadpoolctl.threadpool_limits(1):
            train_epoch(create_network())
        print(count_workers())
        os.sched_setaffinity(0, [{min(cores)}])
        train_epoch(create_network())
        print(count_workers())
        os.sched_setaffinity(0, {cores})
        train_epoch(create_network())
        print(count_workers() > 0)
    """
    assert run_script(script) == ["0", "0", "True"]
    script = """
        for threads in (None, 2):
            train_epoch(create_network(threads))
            print(count_workers())
    """
    assert run_script(script, OMP_NUM_THREADS="1") == ["0", "1"]


@pytest.mark.slow
def test_training_in_joblib_workers_matches_serial_training():
    pytest.importorskip("joblib")
    script = """
        import joblib

        def run_job(net):
            train_epoch(net)
            return net, count_workers()

        reference = create_network()
        train_epoch(reference)
        expected = train_epoch(reference)
        for backend in ("loky", "threading"):
            limit = {"inner_max_num_threads": 1} if backend == "loky" else {}
            with joblib.parallel_config(backend, n_jobs=2, **limit):
                jobs = (joblib.delayed(run_job)(create_network()) for _ in range(4))
                results = joblib.Parallel()(jobs)
            print(all(train_epoch(net) == expected for net, _ in results))
            if backend == "loky":
                print(max(count for _, count in results))
    """
    assert run_script(script) == ["True", "0", "True"]
