"""Gradient descent on an ill-conditioned quadratic, at a stable and an unstable learning rate.

    python examples/valley.py valley.png

The largest curvature is 10, so descent is stable only if the learning rate is below 2 / 10.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import hadamard as hd

CURVATURE = np.array([1.0, 10.0])
INITIAL_POINT = [-4.0, 0.8]
STEP_COUNT = 20
LEARNING_RATES = {"Stable": 0.15, "Unstable": 0.206}
COLORS = {"Stable": "tab:blue", "Unstable": "tab:red"}


def compute_loss(point):
    return 0.5 * np.sum(CURVATURE * point**2, axis=-1)


def compute_gradient(point):
    return CURVATURE * point


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_path", nargs="?", default="valley.png", help="the PNG to write")
    output_path = parser.parse_args().output_path

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    *contour_axes, loss_axes = figure.subplots(1, 3)
    grid_x, grid_y = np.meshgrid(np.linspace(-4.5, 2, 100), np.linspace(-2.8, 2.8, 100))
    grid_losses = compute_loss(np.stack([grid_x, grid_y], axis=-1))
    for axes, (title, lr) in zip(contour_axes, LEARNING_RATES.items(), strict=True):
        color = COLORS[title]
        path = hd.descend(compute_gradient, INITIAL_POINT, hd.SGD(lr), STEP_COUNT)
        losses = compute_loss(path)
        print(f"lr {lr}: the loss goes from {losses[0]:.3g} to {losses[-1]:.3g}")
        axes.contour(grid_x, grid_y, grid_losses, np.linspace(0.7, 6.3, 9) ** 2, colors="0.82")
        axes.plot(*path.T, ".-", color=color, linewidth=1)
        axes.plot(0, 0, "k+")
        axes.annotate("start", INITIAL_POINT, xytext=(-8, 6), textcoords="offset points")
        axes.set(title=f"{title}: η = {lr}", xlabel="w₁ (curvature 1)", ylabel="w₂ (curvature 10)")
        loss_axes.semilogy(losses, ".-", color=color, label=f"η = {lr}")
    loss_axes.set(title="Loss", xlabel="step", xticks=range(0, STEP_COUNT + 1, 5))
    loss_axes.legend(frameon=False)
    figure.savefig(output_path, dpi=90)


if __name__ == "__main__":
    main()
