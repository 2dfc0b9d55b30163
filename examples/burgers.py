"""Solves Burgers' equation with a physics-informed network, and plots the solution.

    u_t + u u_x = ν u_xx,  u(x, 0) = −sin πx,  u(±1, t) = 0

The network sees only the equation and the boundary values. Needs the `plot` extra.

    python examples/burgers.py
"""

import numpy as np
from matplotlib.figure import Figure

import hadamard as hd

NU = 0.01 / np.pi


def burgers(xp, x, u, nu=NU):
    return u.derivative(1) + u.value * u.derivative(0) - nu * u.derivative(0, 0)


def draw_points(rng, count=25_600):
    return rng.uniform([-1, 0], [1, 1], (count, 2))


def compute_solution(points):
    """Return the exact solution, from the Cole–Hopf transform and Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(150)
    angles = np.pi * (points[:, :1] - np.sqrt(4 * NU * points[:, 1:]) * nodes)
    kernel = weights * np.exp(-np.cos(angles) / (2 * np.pi * NU))
    return -np.sum(np.sin(angles) * kernel, axis=1) / np.sum(kernel, axis=1)


def main():
    boundary = draw_points(np.random.default_rng(0), 4096)
    boundary[:2048, 1], boundary[2048:3072, 0], boundary[3072:, 0] = 0, -1, 1

    net = hd.Network([2, 32, 32, 32, 32, 1], activation="tanh", seed=0)
    history = net.fit(
        boundary,
        -np.sin(np.pi * boundary[:, 0]),
        constraints=[hd.Constraint(burgers, draw_points, weight=0.01, batch_size=512)],
        optimizer=hd.SOAP(hd.Cosine(0.01), betas=(0.99, 0.99)),
        epochs=200,
    )

    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))
    grid = np.column_stack([x.ravel(), t.ravel()])
    predicted, exact = net.predict(grid).reshape(x.shape), compute_solution(grid).reshape(x.shape)
    print(f"Relative L2 error: {np.linalg.norm(predicted - exact) / np.linalg.norm(exact):.5f}")

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    field_axes, profile_axes, loss_axes = figure.subplots(1, 3)
    figure.colorbar(field_axes.pcolormesh(t, x, predicted, cmap="RdBu_r"))
    field_axes.set(title="u(x, t)", xlabel="t", ylabel="x")
    for row in (0, 30, 100):
        profile_axes.plot(x[row], exact[row], color="0.8", linewidth=4)
        profile_axes.plot(x[row], predicted[row], label=f"t = {t[row, 0]:g}")
    profile_axes.set(title="Network, and exact solution in gray", xlabel="x")
    for name, losses in history.term_losses.items():
        loss_axes.semilogy(losses, label=name)
    loss_axes.set(title="Loss terms", xlabel="epoch")
    profile_axes.legend()
    loss_axes.legend()
    figure.savefig("burgers.png", dpi=80)


if __name__ == "__main__":
    main()
