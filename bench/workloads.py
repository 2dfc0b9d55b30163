"""The training workloads and their synthetic data."""

import math
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from examples.idx import load_fashion_mnist

LEARNING_RATE = 1e-3
MOMENTUM = 0.9
# For each backend under test: the `backend` argument of `Network`, and the device of both cases.
BACKENDS = {
    "numpy": ("numpy", "cpu"),
    "jax": ("jax", "cpu"),
    "cupy": ("cupy", "gpu"),
    "jax_gpu": ("jax", "gpu"),
}


class Workload(NamedTuple):
    widths: tuple[int, ...]
    activation: str
    loss: str
    optimizer: str
    batch_size: int
    row_count: int  # a multiple of `batch_size`, so that no baseline compiles a second shape
    dtype: str = "float32"
    batch_norm: bool = False
    residual: bool = False
    dropout: float = 0.0
    clip_norm: float | None = None
    precision: str = "full"  # or "fast". A baseline may also multiply in "bfloat16".
    data_directory: Path | None = None  # of Fashion-MNIST, which then replaces the synthetic data

    @property
    def steps_per_epoch(self) -> int:
        return self.row_count // self.batch_size

    @property
    def flops_per_step(self) -> int:
        """Matmul FLOPs per step. The first layer computes no gradient for its input."""
        weight_counts = [
            input_width * output_width for input_width, output_width in pairwise(self.widths)
        ]
        return 2 * self.batch_size * (3 * sum(weight_counts) - weight_counts[0])

    def shrink(self) -> "Workload":
        """Return the same network with a few small batches, for a smoke test."""
        batch_size = min(self.batch_size, 128)
        return self._replace(
            batch_size=batch_size,
            row_count=batch_size * min(self.steps_per_epoch, max(4, 512 // batch_size)),
        )


CORE_WORKLOADS = {
    "classic": Workload((784, 30, 10), "sigmoid", "quadratic", "sgd", 10, 50_000),
    "default": Workload((784, 100, 10), "relu", "cross_entropy", "adam", 200, 60_000),
    "small": Workload((8, 64, 64, 1), "tanh", "quadratic", "adam", 32, 64_000),
    "tabular": Workload((54, 256, 256, 7), "relu", "cross_entropy", "adam", 256, 102_400),
    "deep": Workload((32, *[64] * 12, 10), "relu", "cross_entropy", "adam", 128, 64_000),
    "field": Workload((32, 64, 64, 64, 64, 3), "relu", "quadratic", "adam", 16_384, 524_288),
    "wide": Workload((784, 1024, 1024, 10), "relu", "cross_entropy", "adam", 512, 20_480),
}
WORKLOADS = CORE_WORKLOADS | {
    "remedies": Workload(
        (54, *[128] * 4, 7), "relu", "cross_entropy", "adam", 256, 25_600
    )._replace(batch_norm=True, residual=True, dropout=0.1, clip_norm=1.0),
    "hundred": Workload((32, *[64] * 99, 10), "relu", "cross_entropy", "adam", 128, 1_280),
}

ACTIVATIONS = ("relu", "leaky_relu", "elu", "tanh", "sigmoid", "gelu", "silu", "softplus", "sine")
LOSSES = ("quadratic", "cross_entropy", "binary_cross_entropy", "absolute", "huber", "poisson")
OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "rmsprop")
_EPOCH_FLOPS = 2e9  # for a random workload; ten epochs then take about 0.1 s


def generate_workload(seed: int, index: int) -> Workload:
    """Sample 1 to 8 hidden layers, and log-uniform widths (3-700) and batch size (1-5,000)."""
    rng = np.random.default_rng([seed, index])

    def sample_log_uniform(low: int, high: int) -> int:
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    widths = tuple(sample_log_uniform(3, 700) for _ in range(rng.integers(1, 9) + 2))
    activation, loss, optimizer, dtype = (
        str(rng.choice(names))
        for names in (ACTIVATIONS, LOSSES, OPTIMIZERS, ("float32", "float64"))
    )
    workload = Workload(widths, activation, loss, optimizer, sample_log_uniform(1, 5000), 0, dtype)
    # Include the update and elementwise operations, or narrow networks would run far longer.
    matmul_and_update_cost = workload.flops_per_step * (1 + 16 / workload.batch_size)
    step_cost = matmul_and_update_cost + 300 * workload.batch_size * sum(widths)
    step_count = int(np.clip(_EPOCH_FLOPS / step_cost, 2, 2000))
    return workload._replace(row_count=workload.batch_size * step_count)


@lru_cache(maxsize=1)
def generate_data(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Return normally distributed inputs, and targets that are a learnable function of them."""
    if workload.data_directory:
        images, labels = load_fashion_mnist(workload.data_directory)[:2]
        rows = slice(workload.row_count)
        x, y = images[rows] / np.float32(255), labels[rows].astype(np.int32)
        return x, y if workload.loss == "cross_entropy" else np.eye(10, dtype=x.dtype)[y]
    rng, input_width = np.random.default_rng(0), workload.widths[0]
    x = rng.standard_normal((workload.row_count, input_width), dtype=workload.dtype)
    weight = rng.standard_normal((input_width, workload.widths[-1]), dtype=workload.dtype)
    projection = x @ weight / input_width**0.5
    match workload.loss:
        case "cross_entropy":
            return x, projection.argmax(axis=1).astype(np.int32)
        case "binary_cross_entropy":
            return x, (projection > 0).astype(workload.dtype)
        case "poisson":
            return x, rng.poisson(np.exp(np.tanh(projection))).astype(workload.dtype)
        case _:
            return x, np.tanh(projection)


def generate_parameters(workload: Workload) -> dict[str, np.ndarray]:
    """Return the initial parameters of all implementations, keyed like `Network.parameters`."""
    rng, parameters = np.random.default_rng(1), {}
    for index, (input_width, output_width) in enumerate(pairwise(workload.widths), start=1):
        weight_shape = output_width, input_width
        parameters[f"dense{index}.weight"] = rng.normal(0, input_width**-0.5, weight_shape)
        if workload.batch_norm and index < len(workload.widths) - 1:
            for suffix, initial_value in {"scale": 1, "shift": 0, "mean": 0, "variance": 1}.items():
                parameters[f"batch_norm{index}.{suffix}"] = np.full(output_width, initial_value)
        else:
            parameters[f"dense{index}.bias"] = np.zeros(output_width)
    return {name: value.astype(workload.dtype) for name, value in parameters.items()}


def split_batches(workload: Workload) -> list[tuple[np.ndarray, np.ndarray]]:
    x, y = generate_data(workload)
    step_count = workload.steps_per_epoch
    return list(zip(np.split(x, step_count), np.split(y, step_count), strict=True))


def generate_sample_weights(workload: Workload) -> np.ndarray:
    """Return sample weights with a mean of 1."""
    return np.linspace(0.5, 1.5, workload.row_count, dtype=workload.dtype)


def generate_data_frame(workload: Workload) -> Any:
    """Return the inputs as a float64 data frame, like the result of `pandas.read_csv`."""
    import pandas

    return pandas.DataFrame(generate_data(workload)[0].astype(np.float64)).add_prefix("column")


def split_blocks(x: np.ndarray, y: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return blocks of 10,000 rows, as a data loader would provide them."""
    return [
        (x[start : start + 10_000], y[start : start + 10_000]) for start in range(0, len(x), 10_000)
    ]
