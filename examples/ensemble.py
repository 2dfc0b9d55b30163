"""Error bars from an ensemble: 32 networks, each with its own seed and bootstrap sample.

python examples/ensemble.py [--figure ensemble.png]
"""

import argparse

import numpy as np
from matplotlib import pyplot

import hadamard as hd

NETWORK_COUNT = 32


def target_function(x):
    return np.sin(3 * x) + x / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--figure", default="ensemble.png", help="output path of the figure")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    x = rng.uniform(0.6, 2, 160) * rng.choice([-1, 1], 160)  # with a gap in the middle
    y = target_function(x) + rng.normal(0, 0.2, len(x))

    nets = [
        hd.Network([1, 32, 32, 1], activation="tanh", seed=seed) for seed in range(NETWORK_COUNT)
    ]
    bootstrap_indices = rng.integers(len(x), size=(NETWORK_COUNT, len(x)))
    hd.fit_many(
        nets, x, y, rows=bootstrap_indices, optimizer=hd.Adam(0.01), epochs=200, batch_size=32
    )

    grid = np.linspace(-3, 3, 241)
    predictions = np.stack([net.predict(grid)[:, 0] for net in nets])
    mean, std = predictions.mean(axis=0), predictions.std(axis=0, ddof=1)
    region_masks = {
        "within the data": (abs(grid) >= 0.6) & (abs(grid) <= 2),
        "in the gap": abs(grid) < 0.6,
        "beyond the data": abs(grid) > 2,
    }
    for name, mask in region_masks.items():
        error = abs(mean - target_function(grid))[mask].mean()
        print(f"{name}: std {std[mask].mean():.2f}, error {error:.2f}")

    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    axes.fill_between(grid, mean - 2 * std, mean + 2 * std, alpha=0.25, label="± 2 std")
    axes.plot(grid, mean, label=f"mean of {NETWORK_COUNT} networks")
    axes.plot(grid, target_function(grid), "k--", linewidth=1, label="target function")
    axes.plot(x, y, ".", color="C1", markersize=3, label="data")
    axes.set(xlabel="x", ylabel="y")
    axes.legend()
    figure.savefig(options.figure, dpi=90)


if __name__ == "__main__":
    main()
