"""Finds the viscosity ν of Burgers' equation from 2,000 samples of its solution.

ν is a trainable scalar of the constraint. The network trains its logarithm, so ν stays positive.
Needs the `plot` extra.

    python examples/inverse_burgers.py
"""

import numpy as np
from burgers import NU, burgers, compute_solution, draw_points
from matplotlib.figure import Figure

import hadamard as hd


def compute_residual(xp, x, u, log_nu):
    return burgers(xp, x, u, xp.exp(log_nu))


def main():
    samples = draw_points(np.random.default_rng(0), 2000)
    constraint = hd.Constraint(
        compute_residual,
        draw_points,
        weight=0.01,
        batch_size=512,
        parameters={"log_nu": np.log(0.1)},
    )
    estimates = []

    def record_estimate(net, history):
        estimates.append(np.exp(net.parameters["constraint.log_nu"]))

    net = hd.Network([2, 32, 32, 32, 32, 1], activation="tanh", seed=0)
    net.fit(
        samples,
        compute_solution(samples),
        constraints=[constraint],
        optimizer=hd.SOAP(hd.Cosine(0.01), betas=(0.95, 0.99)),
        epochs=160,
        callback=record_estimate,
    )
    print(f"Estimated viscosity {estimates[-1]:.6f}, true viscosity {NU:.6f}")

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    sample_axes, estimate_axes = figure.subplots(1, 2)
    sample_axes.scatter(*samples.T[::-1], c=compute_solution(samples), s=6, cmap="RdBu_r")
    sample_axes.set(title="Samples of u", xlabel="t", ylabel="x")
    estimate_axes.semilogy(estimates, label="estimate")
    estimate_axes.axhline(NU, color="gray", linestyle=":", label="true value")
    estimate_axes.set(title="ν", xlabel="epoch")
    estimate_axes.legend()
    figure.savefig("inverse_burgers.png", dpi=80)


if __name__ == "__main__":
    main()
