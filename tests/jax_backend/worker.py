"""Training scenarios that run in a subprocess, because JAX's devices are fixed at initialization.

Usage: worker.py SCENARIO OUTPUT_DIRECTORY DEVICE_COUNT [PROCESS_INDEX PORT]
"""

import functools
import os
import runpy
import signal
import sys
import warnings
from pathlib import Path

import numpy as np

import hadamard as hd

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/two_processes.py"
# Batches of 10 rows and a last one of 3 both need padding on 4 devices. One shard is all padding.
FIT_ARGUMENTS = {"epochs": 2, "batch_size": 10, "clip_norm": 0.5, "optimizer": hd.Adam(0.01)}


def generate_data():
    x = np.random.default_rng(0).normal(size=(43, 5)).astype(np.float32)
    return x, x[:, :3].argmax(axis=1)


def create_network(**arguments):
    defaults = {"activation": "tanh", "loss": "cross_entropy", "seed": 0}
    regularization = {"batch_norm": True, "dropout": 0.25, "l2": 0.01, "standardize": True}
    return hd.Network([5, 8, 3], **defaults | regularization | arguments)


def train_and_collect_outputs(net):
    """Train `net`, and return the outputs that must not depend on the devices."""
    x, y = generate_data()
    history = net.fit(
        x, y, validation=(x[:7], y[:7]), sample_weight=np.arange(43.0), **FIT_ARGUMENTS
    )
    outputs = {
        "loss": history.loss,
        "validation_loss": history.validation_loss,
        "predictions": net.predict(x[:7]),
    }
    return outputs | net.parameters


def save_training_outputs(output_directory, process_index):
    from hadamard_jax.data_source import DataSource

    gather_on_host = DataSource._gather_on_host
    row_counts = []

    def count_gathered_rows(source, indices, padded_length):
        if source.array.ndim == 2:
            row_counts.append(indices.size)
        return gather_on_host(source, indices, padded_length)

    DataSource._gather_on_host = count_gathered_rows
    net = create_network(backend="jax", devices="all")
    np.savez(
        output_directory / f"outputs{process_index}.npz",
        **train_and_collect_outputs(net),
        gathered_row_count=sum(row_counts),
    )
    net.save(output_directory / f"network{process_index}.safetensors")


def print_training_hlo(output_directory, process_index):
    """Print the optimized HLO of the training loop, which includes its collective operations."""
    from hadamard_jax import backend, kernels

    def create_printing_kernels(*key):
        printing_kernels = kernels.Kernels(*key)
        run_steps = printing_kernels.run_steps

        def print_and_run_steps(*arguments):
            print(run_steps.lower(*arguments).compile().as_text())
            return run_steps(*arguments)

        printing_kernels.run_steps = print_and_run_steps
        return printing_kernels

    backend.get_kernels = create_printing_kernels
    x, y = generate_data()
    net = create_network(backend="jax", devices="all", batch_norm=False)
    net.fit(x[:40], y[:40], **FIT_ARGUMENTS | {"epochs": 1})


def run_example(output_directory, process_index):
    runpy.run_path(str(EXAMPLE_PATH))["train_network"](output_directory)


def save_outputs_and_print_seed_errors(output_directory, process_index):
    save_training_outputs(output_directory, process_index)
    x, y = generate_data()
    different_weights_net, different_shuffle_net = (
        create_network(backend="jax", devices="all", seed=None) for _ in range(2)
    )
    # With equal parameters, only the shuffle order differs between the processes.
    different_shuffle_net.set_parameters(create_network().parameters)
    for net in (different_weights_net, different_shuffle_net):
        try:
            net.fit(x, y, **FIT_ARGUMENTS)
        except ValueError as error:
            print(error)


def kill_process_after_first_epoch(output_directory, process_index):
    def save_and_kill(net, history):
        net.save(output_directory / "network.safetensors")
        if process_index == 1 and len(history.loss) == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    create_network(backend="jax", devices="all").fit(
        *generate_data(), callback=save_and_kill, **FIT_ARGUMENTS
    )


def resume_training(output_directory, process_index):
    net = hd.load(output_directory / "network.safetensors", backend="jax", devices="all")
    net.fit(*generate_data(), **FIT_ARGUMENTS | {"epochs": 1})
    net.save(output_directory / "resumed.safetensors")


def main(scenario, output_directory, device_count, process_index=0, port=None):
    import jax
    from jaxlib import _jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(device_count))
    if port:
        # By default, gloo binds the address that the host name resolves to.
        create_collectives = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = functools.partial(create_collectives, hostname="127.0.0.1")
        jax.distributed.initialize(
            f"127.0.0.1:{port}",
            num_processes=2,
            process_id=int(process_index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=f"127.0.0.1:{port}",
            heartbeat_timeout_seconds=10,
        )
    warnings.simplefilter("error")
    globals()[scenario](Path(output_directory), int(process_index))


if __name__ == "__main__":
    main(*sys.argv[1:])
