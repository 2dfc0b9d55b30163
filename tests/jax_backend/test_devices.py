"""One network on several devices and processes, compared with a single device."""

import math
import re
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

import hadamard as hd
from tests.jax_backend import worker

pytest.importorskip("jax")


def run_workers(scenario, output_directory, *, device_count, process_count=1):
    """Run `scenario` in worker processes, and return their exit codes and logs."""
    command = [sys.executable, worker.__file__, scenario, str(output_directory), str(device_count)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    log_paths = [output_directory / f"{index}.log" for index in range(process_count)]
    with ExitStack() as stack:
        processes = []
        for index, log_path in enumerate(log_paths):
            cluster_arguments = [str(index), str(port)] if process_count > 1 else []
            log_file = stack.enter_context(log_path.open("w"))
            process = subprocess.Popen(
                command + cluster_arguments, stdout=log_file, stderr=log_file
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        exit_codes = [process.wait(timeout=240) for process in processes]
    return exit_codes, [path.read_text() for path in log_paths]


def assert_close(actual, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=1e-5, err_msg=name)


def test_four_devices_match_one_device(tmp_path):
    exit_codes, logs = run_workers("save_training_outputs", tmp_path, device_count=4)
    assert exit_codes == [0], logs[0]
    with np.load(tmp_path / "outputs0.npz") as actual:
        assert_close(actual, worker.train_and_collect_outputs(worker.create_network(backend="jax")))


@pytest.mark.slow
def test_two_processes_match_one_device(tmp_path):
    exit_codes, logs = run_workers(
        "save_outputs_and_print_seed_errors", tmp_path, device_count=1, process_count=2
    )
    assert exit_codes == [0, 0], "\n".join(logs)
    expected = worker.train_and_collect_outputs(worker.create_network(backend="jax"))
    for process_index, log in enumerate(logs):
        with np.load(tmp_path / f"outputs{process_index}.npz") as actual:
            assert_close(actual, expected)
            # Each process gathers half of each batch, for 2 epochs.
            assert actual["gathered_row_count"] == 2 * (4 * 5 + 2)
        assert "disagree about the network's weights. Pass the same seed to Network" in log
        assert "disagree about the batches" in log
    assert [path.name for path in tmp_path.glob("network*")] == ["network0.safetensors"]
    loaded = hd.load(tmp_path / "network0.safetensors")
    assert_close(expected, loaded.parameters)


@pytest.mark.slow
def test_killed_process_fails_peer_and_training_resumes_from_checkpoint(tmp_path):
    exit_codes, logs = run_workers(
        "kill_process_after_first_epoch", tmp_path, device_count=2, process_count=2
    )
    assert exit_codes[1] == -signal.SIGKILL, logs[1]
    assert exit_codes[0] != 0
    assert "gloo" in logs[0].lower(), logs[0]
    uninterrupted_net = worker.create_network(backend="jax")
    uninterrupted_net.fit(*worker.generate_data(), **worker.FIT_ARGUMENTS)

    single_process_net = hd.load(tmp_path / "network.safetensors")
    assert single_process_net.steps == 5
    single_process_net.fit(*worker.generate_data(), **worker.FIT_ARGUMENTS | {"epochs": 1})
    assert_close(single_process_net.parameters, uninterrupted_net.parameters)

    exit_codes, logs = run_workers("resume_training", tmp_path, device_count=2, process_count=2)
    assert exit_codes == [0, 0], "\n".join(logs)
    assert_close(hd.load(tmp_path / "resumed.safetensors").parameters, uninterrupted_net.parameters)


@pytest.mark.slow
def test_only_gradients_and_loss_are_communicated(tmp_path):
    exit_codes, (hlo,) = run_workers("print_training_hlo", tmp_path, device_count=4)
    assert exit_codes == [0], hlo
    assert not re.search("all-gather|all-to-all|collective-permute", hlo)
    all_reduce_types = " ".join(re.findall(r"= (.*) all-reduce\(", hlo))
    element_count = 0
    for shape in re.findall(r"f32\[(.*?)\]", all_reduce_types):
        element_count += math.prod(map(int, re.findall(r"\d+", shape)))
    assert element_count == (5 * 8 + 8) + (8 * 3 + 3) + 1


@pytest.mark.slow
def test_example_trains_and_resumes(tmp_path):
    runpy.run_path(str(worker.EXAMPLE_PATH))["write_data"](tmp_path)
    for steps in (200, 400):
        exit_codes, logs = run_workers("run_example", tmp_path, device_count=1, process_count=2)
        assert exit_codes == [0, 0], "\n".join(logs)
        assert hd.load(tmp_path / "network.safetensors").steps == steps
    assert float(logs[0].split("loss ")[-1].split()[0]) < 0.1
