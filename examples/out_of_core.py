"""Trains on a directory of files, in a process that is killed and then started again.

Only a few blocks are in memory at a time. The second process repeats the same call of `fit`, and
ends on the same weights as a run that was not interrupted.

    python examples/out_of_core.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import hadamard as hd

FILE_COUNT, ROWS_PER_FILE = 20, 10_000


def train_network(data_directory, checkpoint):
    def read_blocks():
        for path in sorted(data_directory.glob("*.npy")):
            table = np.load(path)
            yield table[:, :-1], table[:, -1]

    def print_epoch(net, history):
        print(f"epoch {len(history.loss)}: R² {history.metrics['r2'][-1]:.4f}", flush=True)

    net = hd.Network([8, 64, 64, 1], seed=0)
    net.fit(
        read_blocks,
        epochs=8,
        metrics=["r2"],
        checkpoint=checkpoint,
        callback=print_epoch if checkpoint else None,
        progress=False,
    )
    return net


def write_files(data_directory):
    rng = np.random.default_rng(0)
    for index in range(FILE_COUNT):
        x = rng.normal(size=(ROWS_PER_FILE, 8)).astype(np.float32)
        y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2]
        np.save(data_directory / f"part{index:02}.npy", np.column_stack([x, y]))


def main(data_directory):
    write_files(data_directory)
    command = [sys.executable, __file__, data_directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for _ in range(3):
            print(process.stdout.readline(), end="")
        process.kill()
    print("killed")
    resumed = train_network(data_directory, data_directory / "run.safetensors").parameters
    uninterrupted = train_network(data_directory, None).parameters
    is_equal = all(np.array_equal(resumed[key], uninterrupted[key]) for key in resumed)
    print(f"equal to an uninterrupted run: {is_equal}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train_network(Path(sys.argv[1]), Path(sys.argv[1], "run.safetensors"))
    else:
        with tempfile.TemporaryDirectory() as directory:
            main(Path(directory))
