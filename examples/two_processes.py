"""Two processes on this machine train one network, each on its half of every batch.

python examples/two_processes.py DIRECTORY

The data and a checkpoint are written to DIRECTORY, and a second run resumes from the checkpoint.
On a cluster, the scheduler starts the processes, and each calls `jax.distributed.initialize()` with
no arguments, then `train`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import hadamard as hd


def write_data(directory):
    x = np.random.default_rng(0).standard_normal((20_000, 16), dtype=np.float32)
    np.save(directory / "x.npy", x)
    np.save(directory / "y.npy", np.sin(x[:, 0]) * x[:, 1])


def train_network(directory):
    """Train or resume the network. Every process must call this with the same arguments."""
    x, y = (np.load(directory / name, mmap_mode="r") for name in ("x.npy", "y.npy"))
    path = directory / "network.safetensors"
    if path.exists():
        net = hd.load(path, backend="jax", devices="all")
    else:
        net = hd.Network([16, 64, 64, 1], backend="jax", devices="all", seed=0)

    def save_checkpoint(net, history):
        net.save(path)  # only the first process writes
        if jax.process_index() == 0:
            print(f"step {net.steps}: loss {history.loss[-1]:.4f}")

    net.fit(x, y, epochs=5, batch_size=500, callback=save_checkpoint, progress=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="for the data and the checkpoint")
    parser.add_argument("--port", type=int, default=29500, help="an unused port on 127.0.0.1")
    parser.add_argument("--process", type=int, help="run as the worker with this index, 0 or 1")
    options = parser.parse_args()
    if options.process is None:
        options.directory.mkdir(parents=True, exist_ok=True)
        write_data(options.directory)
        command = [sys.executable, *sys.argv]
        processes = [subprocess.Popen([*command, f"--process={index}"]) for index in (0, 1)]
        sys.exit(max(abs(process.wait()) for process in processes))

    address = f"127.0.0.1:{options.port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=options.process,
        local_device_ids=[options.process],  # with GPUs, one for each process
        # Without these, JAX listens on every interface and looks for a cloud cluster.
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    train_network(options.directory)


if __name__ == "__main__":
    main()
