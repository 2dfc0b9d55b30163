"""Fits a photograph as a neural field, from pixel coordinates to color, with four architectures.

Needs the `plot` and `sklearn` extras.

    python examples/image_field.py
"""

import time

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import hadamard as hd


def create_networks():
    """Return each network and its learning rate, by name. The coordinates are from −1 to 1."""
    head = [hd.Dense(256, 256), "relu", hd.Dense(256, 3)]
    grid = hd.HashGrid(2, max_resolution=320, bounds=(-1, 1))
    grid_head = [hd.Dense(24, 64), "relu", hd.Dense(64, 64), "relu", hd.Dense(64, 3)]
    return {
        "ReLU": (hd.Network([2, 256, 256, 256, 3], seed=0), 3e-3),
        "Fourier features": (hd.Network([hd.FourierFeatures(2, 256), *head], seed=0), 1e-2),
        "SIREN": (hd.Network([2, 256, 256, 256, 3], activation=hd.Sine(), seed=0), 1e-3),
        "Hash grid": (hd.Network([grid, *grid_head], seed=0), 2e-2),
    }


def main():
    image = (load_sample_image("china.jpg")[:426] / 255).reshape(213, 2, 320, 2, 3).mean((1, 3))
    axes = [np.linspace(-1, 1, length) for length in image.shape[:2]]
    coordinates = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
    colors = image.reshape(-1, 3)

    figure = Figure(figsize=(12, 2.4), layout="constrained")
    for panel, (name, (net, lr)) in zip(
        figure.subplots(1, 4), create_networks().items(), strict=True
    ):
        start = time.perf_counter()
        net.fit(coordinates, colors, epochs=20, batch_size=2048, optimizer=hd.Adam(hd.Cosine(lr)))
        seconds, predicted = time.perf_counter() - start, net.predict(coordinates)
        title = f"{name}: {-10 * np.log10(np.mean((predicted - colors) ** 2)):.1f} dB"
        print(f"{title} in {seconds:.1f} s")
        panel.imshow(predicted.reshape(image.shape).clip(0, 1))
        panel.set(title=title, xticks=[], yticks=[])
    figure.savefig("image_field.png", dpi=80)


if __name__ == "__main__":
    main()
