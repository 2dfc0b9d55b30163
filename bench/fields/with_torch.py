"""The image in PyTorch."""

import math

import numpy as np
import torch
from array_api_compat import torch as xp

from bench.fields import problems
from bench.fields.with_hadamard import create_hash_grid_network
from hadamard.program import Array


def fit_siren(epochs: int, batch_size: int, lr: float) -> Array:
    """Return the predictions of a SIREN with the initialization of Sitzmann et al. (2020)."""
    torch.manual_seed(0)
    coordinates, colors = map(torch.from_numpy, problems.load_image())
    first, *hidden, last = layers = torch.nn.ModuleList(
        torch.nn.Linear(*widths) for widths in [(2, 256), (256, 256), (256, 256), (256, 3)]
    )
    for layer in layers:
        bound = 1 / 2 if layer is first else math.sqrt(6 / 256) / 30
        torch.nn.init.uniform_(layer.weight, -bound, bound)

    def predict(x: Array) -> Array:
        a = 2 * x - 1
        for layer in (first, *hidden):
            a = torch.sin(30 * layer(a))
        return last(a)

    optimizer = torch.optim.Adam(layers.parameters(), lr, fused=True)
    batch_count = len(colors) // batch_size
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batch_count)
    for _ in range(epochs):
        for rows in torch.randperm(len(colors)).split(batch_size):
            _take_step(optimizer, predict(coordinates[rows]), colors[rows])
            schedule.step()
    return predict(coordinates).detach().numpy()


def create_image_trainer(batch_size: int) -> problems.ImageTrainer:
    torch.manual_seed(0)
    coordinates, colors = map(torch.from_numpy, problems.load_image())
    values = create_hash_grid_network().parameters
    values["hash_grid1.weight"] = problems.convert_table(values["hash_grid1.weight"])
    table, *arrays = parameters = [torch.tensor(v, requires_grad=True) for v in values.values()]
    optimizer = torch.optim.Adam(parameters, **problems.HASH_GRID_ADAM, fused=True)

    def predict(x: Array) -> Array:
        indices, weights = problems.locate_corners(xp, x)
        entries = table.index_select(0, indices.ravel()).reshape(*indices.shape, -1)
        a = (entries * weights[..., None]).sum(0).reshape(len(x), -1)
        for weight, bias in zip(arrays[:-2:2], arrays[1:-2:2], strict=True):
            a = torch.nn.functional.linear(a, weight, bias).relu()
        return torch.nn.functional.linear(a, *arrays[-2:])

    def run_epochs(count: int) -> None:
        for _ in range(count):
            for rows in torch.randperm(len(colors)).split(batch_size):
                _take_step(optimizer, predict(coordinates[rows]), colors[rows])

    return problems.ImageTrainer(run_epochs, lambda: np.asarray(predict(coordinates).detach()))


def _take_step(optimizer: torch.optim.Optimizer, predicted: Array, colors: Array) -> None:
    optimizer.zero_grad()
    (0.5 * (predicted - colors).square().sum() / len(colors)).backward()
    optimizer.step()
