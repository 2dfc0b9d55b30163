"""Fixed and random network shapes that together cover every kernel type and every strategy."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    arguments: dict  # of `Network`
    row_count: int
    batch_size: int


WIDTHS = (1, 2, 3, 7, 16, 17, 31, 48, 65, 100, 131)
FIXED_CASES = [
    # Split-K over the features.
    Case({"layers": [301, 29, 10], "loss": "cross_entropy"}, 47, 10),
    # Split-K over the batch.
    Case({"layers": [5, 67, 19, 1], "activation": "tanh"}, 2_300, 1_201),
    # Several stages.
    Case({"layers": [9, 33, 33, 3], "batch_norm": True, "dropout": 0.1, "residual": True}, 38, 37),
    # The dot kernel.
    Case({"layers": [7, 43, 101, 67], "activation": "tanh", "dtype": "float64"}, 8, 3),
    # The dot kernel and the widest GEMM panels.
    Case({"layers": [7, 147, 35, 9], "activation": "tanh"}, 3, 1),
    # A packed left operand.
    Case({"layers": [101, 197, 3], "activation": "tanh"}, 130, 97),
    # A packed left operand, with split-K over the batch.
    Case({"layers": [9, 103, 99], "activation": "tanh", "dtype": "float64"}, 1_100, 1_031),
]
BFLOAT16_CASES = [
    # Split-K over the features, and a last batch of one row.
    Case({"layers": [301, 49, 33], "activation": "tanh", "loss": "cross_entropy"}, 71, 35),
    # Split-K over the batch.
    Case({"layers": [35, 67, 3], "activation": "tanh"}, 1_300, 1_201),
]


def generate_random_case(seed):
    rng = np.random.default_rng(seed)
    layers = rng.choice(WIDTHS, rng.integers(2, 5)).tolist()
    layers[0] = int(rng.choice([layers[0], 397]))
    batch_size = int(rng.choice([2, 5, 13, 64, 257, 1_031]))
    arguments = {
        "layers": layers,
        "activation": str(rng.choice(["tanh", "gelu", "softmax", "sine"])),
        "loss": "cross_entropy" if layers[-1] > 1 and rng.random() < 0.5 else "huber",
        "batch_norm": rng.random() < 0.3,
        "dropout": float(rng.choice([0, 0.2])),
        "l2": float(rng.choice([0, 0.01])),
        "dtype": str(rng.choice(["float32", "float64"])),
    }
    return Case(arguments, int(batch_size * rng.uniform(1, 3)), batch_size)


def generate_data(arguments, row_count):
    rng, layers = np.random.default_rng(0), arguments["layers"]
    x = rng.standard_normal((row_count, layers[0]), np.float32)
    if arguments.get("loss") == "cross_entropy":
        return x, rng.integers(layers[-1], size=row_count)
    return x, rng.standard_normal((row_count, layers[-1]))


def collect_outputs(net, x, y, batch_size, optimizer=None):
    """Train `net`, then return its losses, predictions, gradients and parameters as one vector."""
    history = net.fit(x, y, epochs=2, batch_size=batch_size, optimizer=optimizer)
    outputs = [history.loss, net.predict(x), net.cost(x, y), *net.gradients(x, y).values()]
    outputs += net.parameters.values()
    return np.concatenate([np.ravel(output) for output in outputs])
