"""A learning-rate sweep: 16 rates, from too low to divergent, in one call of `fit_many`.

python examples/sweep.py [--figure sweep.png]
"""

import argparse

import numpy as np
from matplotlib import colors, pyplot

import hadamard as hd

LEARNING_RATES = np.geomspace(1e-4, 10, 16)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--figure", default="sweep.png", help="output path of the figure")
    options = parser.parse_args()
    x = np.random.default_rng(0).normal(size=(4000, 4))
    y = np.sin(x[:, 0] * x[:, 1]) + x[:, 2] * np.tanh(x[:, 3])

    # With one seed, all networks share their initial weights, shuffle order and validation split.
    nets = [hd.Network([4, 32, 32, 1], activation="tanh", seed=0) for _ in LEARNING_RATES]
    optimizers = [hd.SGD(lr) for lr in LEARNING_RATES]
    histories = hd.fit_many(
        nets, x, y, optimizers=optimizers, epochs=30, batch_size=32, validation=0.2
    )

    final_losses = np.array(
        [np.nan if history.error else history.validation_loss[-1] for history in histories]
    )
    for lr, loss, history in zip(LEARNING_RATES, final_losses, histories, strict=True):
        print(f"lr {lr:<8.2g}", "diverged" if history.error else f"validation loss {loss:.3g}")
    print(f"best lr: {LEARNING_RATES[np.nanargmin(final_losses)]:.2g}")

    figure, (epoch_axes, lr_axes) = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    color_map = pyplot.cm.ScalarMappable(colors.LogNorm(LEARNING_RATES[0], LEARNING_RATES[-1]))
    for lr, history in zip(LEARNING_RATES, histories, strict=True):
        if not history.error:
            epoch_axes.semilogy(range(1, 31), history.validation_loss, color=color_map.to_rgba(lr))
    epoch_axes.set(xlabel="epoch", ylabel="validation loss")
    figure.colorbar(color_map, ax=epoch_axes, label="learning rate")
    lr_axes.loglog(LEARNING_RATES, final_losses, "o-")
    min_diverged_lr = LEARNING_RATES[np.isnan(final_losses)][0]
    lr_axes.axvspan(min_diverged_lr, LEARNING_RATES[-1], color="C3", alpha=0.15, label="diverged")
    lr_axes.set(xlabel="learning rate", ylabel="validation loss after 30 epochs")
    lr_axes.legend(loc="lower left")
    figure.savefig(options.figure, dpi=90)


if __name__ == "__main__":
    main()
