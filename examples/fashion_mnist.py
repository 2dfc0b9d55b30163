"""Trains 784-256-128-100-10 on Fashion-MNIST with the default settings.

The data set's authors list 88.33% test accuracy for this network.
"""

import argparse
from pathlib import Path

import numpy as np
from idx import load_fashion_mnist

import hadamard as hd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="contains the four gzipped IDX files")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--precision", default="full", choices=["full", "fast"])
    parser.add_argument("--batch-size", type=int, default=128)
    options = parser.parse_args()
    try:
        x, y, x_test, y_test = load_fashion_mnist(options.data_directory)
    except FileNotFoundError as error:
        parser.error(
            f"{error.filename} is missing. data_directory must contain all four IDX files."
        )
    x, x_test = (np.divide(pixels, 255, dtype=np.float32) for pixels in (x, x_test))

    net = hd.Network(
        [784, 256, 128, 100, 10],
        loss="cross_entropy",
        backend=options.backend,
        precision=options.precision,
        seed=options.seed,
    )

    def print_progress(net: hd.Network, history: hd.History) -> None:
        accuracy = np.mean(net.classify(x_test) == y_test)
        print(f"epoch {len(history.loss):2}: loss {history.loss[-1]:.4f}, test {accuracy:.2%}")

    # The test set is not used for model selection: the result is the last epoch's accuracy.
    net.fit(
        x,
        y,
        epochs=options.epochs,
        batch_size=options.batch_size,
        callback=print_progress,
        progress=False,
    )


if __name__ == "__main__":
    main()
