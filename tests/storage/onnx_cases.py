"""Networks that together cover every layer, activation and scalar operation."""

import numpy as np

import hadamard as hd
from hadamard.equations.activations import ACTIVATIONS


def create_activation(forward):
    return hd.Activation("custom", forward, lambda xp, z, a: xp.ones_like(z), check=False)


def _apply_bitwise_operations(xp, z):
    integers = xp.astype(xp.floor(xp.abs(z) * 4), xp.uint32)
    mixed = ((integers << 3) ^ (integers >> 1) | 1) & ~(integers * 3 + 2)
    selected = xp.where(mixed == 1, integers, xp.maximum(mixed, 2) - xp.minimum(mixed, 1))
    return xp.astype(selected, z.dtype) / 64


def _apply_logical_operations(xp, z):
    mask = ((z > -1) & (z <= 1) | (z >= 2)) ^ ~(z != 0)
    return xp.where(xp.where(z < 0, mask, ~mask), xp.cos(z), xp.sqrt(xp.abs(z)))


def _apply_shape_operations(xp, z):
    column_indices = xp.astype(xp.arange(z.shape[1], dtype=xp.uint32), z.dtype)
    return (
        xp.sum(xp.ones_like(z), axis=1, keepdims=True) * (z - xp.min(z, axis=1)[:, None])
        + column_indices
    )


def _compute_mish_gate(xp, z):
    return xp.tanh(xp.log1p(xp.exp(z)))


MISH = hd.Activation(
    "mish",
    lambda xp, z: z * _compute_mish_gate(xp, z),
    lambda xp, z, a: (
        _compute_mish_gate(xp, z) + z * (1 - _compute_mish_gate(xp, z) ** 2) / (1 + xp.exp(-z))
    ),
)
WIDTHS = [4, 7, 7, 3]
CASES = {
    **{name: {"layers": WIDTHS, "activation": name} for name in ACTIVATIONS if name != "exp"},
    "steep_leaky_relu": {"layers": WIDTHS, "activation": hd.LeakyReLU(0.3)},
    "custom": {"layers": WIDTHS, "activation": MISH},
    "custom_bits": {
        "layers": [4, 7, 3],
        "activation": create_activation(_apply_bitwise_operations),
    },
    "custom_logic": {
        "layers": [4, 7, 3],
        "activation": create_activation(_apply_logical_operations),
    },
    "custom_shapes": {
        "layers": [4, 7, 3],
        "activation": create_activation(_apply_shape_operations),
    },
    "cross_entropy": {"layers": WIDTHS, "loss": "cross_entropy"},
    "binary_cross_entropy": {"layers": [4, 7, 1], "loss": "binary_cross_entropy"},
    "poisson": {"layers": WIDTHS, "activation": "tanh", "loss": "poisson"},
    "widths_of_one": {"layers": [1, 1, 5, 1, 1], "activation": "tanh"},
    "batch_norm": {"layers": WIDTHS, "batch_norm": True},
    "dropout": {"layers": WIDTHS, "dropout": 0.3},
    "residual": {"layers": WIDTHS, "residual": True},
    "standardize": {"layers": WIDTHS, "standardize": True},
    "layer_objects": {
        "layers": [
            hd.BatchNorm(4),
            hd.Dense(4, 6, bias=False),
            hd.Residual(hd.Dense(6, 2), "elu", hd.Residual(hd.Dropout(0.1)), hd.Dense(2, 6)),
            hd.Dense(6, 3),
            "sigmoid",
        ]
    },
}


def train_network(name, dtype, **options):
    """Return the network `CASES[name]`, trained until no array has its initial value, and `x`."""
    net = hd.Network(**CASES[name], dtype=dtype, seed=0, **options)
    weights = [array for key, array in net.parameters.items() if key.endswith(".weight")]
    rng = np.random.default_rng(0)
    x = rng.normal(0.3, 1.2, (33, weights[0].shape[1])).astype(dtype)
    net.fit(x, rng.uniform(size=(33, weights[-1].shape[0])), epochs=3, optimizer=hd.Adam(0.02))
    return net, x


def create_elementwise_network(activation, dtype):
    """Return a network that only applies `activation`."""
    net = hd.Network([hd.Dense(1, 1, bias=False), activation], dtype=dtype, jit=False)
    net.set_parameters({"dense1.weight": [[1.0]]})
    return net


# Functions that ONNX lacks, with arguments at which their naive formulas cancel or overflow.
_SMALL_VALUES = np.geomspace(1e-30, 0.99, 300)
ACCURACY_INPUTS = {
    "expm1": np.concatenate(
        [_SMALL_VALUES, -_SMALL_VALUES, [0, 1, 5, 80, -5, -200, np.inf, -np.inf, np.nan]]
    ),
    "log1p": np.concatenate(
        [_SMALL_VALUES, -_SMALL_VALUES, [0, 1, 5, 1e30, -1, -2, np.inf, np.nan]]
    ),
}
