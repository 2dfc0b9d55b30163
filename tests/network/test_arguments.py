"""Construction of a `Network`: valid arguments, invalid arguments and `repr`."""

import numpy as np
import pytest

import hadamard as hd
from tests.helpers import assert_close, generate_data

LAYER_OBJECTS = [hd.Dense(2, 3), "relu", hd.Dense(3, 2)]

INVALID_ARGUMENTS = [
    ({"loss": "cross_entropy", "output": "sigmoid"}, ValueError, "requires output='softmax'"),
    ({"layers": [*LAYER_OBJECTS, "tanh"], "loss": "poisson"}, ValueError, "requires output='exp'"),
    ({"layers": [*LAYER_OBJECTS, "tanh"], "output": "relu"}, ValueError, "Specify only one"),
    ({"layers": [2, 1], "loss": "cross_entropy"}, ValueError, "binary_cross_entropy"),
    ({"layers": LAYER_OBJECTS, "batch_norm": True}, ValueError, r"hd\.BatchNorm\(width\)"),
    ({"layers": LAYER_OBJECTS, "activation": "tanh"}, ValueError, "requires a list of widths"),
    ({"layers": [hd.Dense(2, 1, name="head")]}, ValueError, "name=.head.. Omit"),
    ({"layers": LAYER_OBJECTS, "residual": True}, ValueError, r"hd\.Residual"),
    ({"layers": LAYER_OBJECTS, "dropout": 0.1}, ValueError, r"hd\.Dropout\(rate\)"),
    (
        {"layers": [hd.Dense(2, 3), hd.Dense(4, 1)]},
        ValueError,
        "dense2 has input width 4.*output width 3",
    ),
    ({"layers": [hd.Dense(2, 3), hd.BatchNorm(2)]}, ValueError, "batch_norm1 has input width 2"),
    (
        {"layers": [hd.Residual(hd.Dense(2, 3))]},
        ValueError,
        "residual1 has input width 2 and output width 3",
    ),
    ({"layers": [hd.BatchNorm(2)]}, ValueError, r"at least one hd\.Dense"),
    ({"layers": [2, hd.Dense(2, 1)]}, TypeError, "do not mix"),
    ({"layers": [hd.Dense, *LAYER_OBJECTS]}, TypeError, "Dense is a layer class"),
    ({"layers": []}, ValueError, "an input and an output"),
    ({"layers": [3]}, ValueError, "an output width"),
    ({"layers": [2, 0, 1]}, ValueError, "at least 1"),
    ({"layers": [2, 2.5, 1]}, TypeError, "must be an integer"),
    ({"layers": 3}, TypeError, "must be a list"),
    ({"activation": "Relu"}, ValueError, "no activation called 'Relu'.*relu"),
    ({"activation": np.tanh}, TypeError, r"hd\.Activation"),
    ({"loss": "mse"}, ValueError, "no loss called 'mse'.*quadratic"),
    ({"loss": np.square}, TypeError, r"hd\.Loss"),
    ({"init": "glorot"}, ValueError, "xavier"),
    ({"init": lambda rng, shape: np.ones(shape[::-1])}, ValueError, "init must return"),
    ({"dropout": 1}, ValueError, "below 1"),
    ({"l1": -1}, ValueError, "l1"),
    ({"l2": np.nan}, ValueError, "l2"),
    ({"dtype": "float16"}, ValueError, "float32"),
    ({"precision": "half"}, ValueError, "precision"),
    ({"threads": 0}, ValueError, "threads"),
    ({"seed": -1}, ValueError, "seed"),
    ({"backend": 3}, TypeError, "Array API namespace"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), INVALID_ARGUMENTS)
def test_invalid_network_arguments_are_rejected(arguments, error, message):
    with pytest.raises(error, match=message):
        hd.Network(**{"layers": [2, 3, 2], **arguments})


@pytest.mark.parametrize(
    ("construct", "error", "message"),
    [
        (lambda: hd.Activation(np.tanh, np.tanh, np.tanh), TypeError, "name"),
        (
            lambda: hd.Activation("custom", np.tanh, 0),
            TypeError,
            "derivative must be a function",
        ),
        (lambda: hd.Loss("custom", 0, np.tanh), TypeError, "value must be a function"),
        (lambda: hd.LeakyReLU(np.inf), ValueError, "finite"),
        (lambda: hd.BatchNorm(3, eps=0), ValueError, "eps"),
        (lambda: hd.BatchNorm(3, eps=np.inf), ValueError, "eps must be finite"),
        (lambda: hd.Dropout("half"), TypeError, "rate must be a number"),
        (lambda: hd.Dense(2, 8, "relu"), TypeError, "bias must be True or False"),
        (lambda: hd.Dense(True, 2), TypeError, "must be an integer"),
        (lambda: hd.check_gradients(None, [0], [0]), TypeError, r"hd\.Network"),
    ],
)
def test_invalid_component_arguments_are_rejected(construct, error, message):
    with pytest.raises(error, match=message):
        construct()


def test_list_of_widths_equals_explicit_layers():
    def create_block(inputs):
        return [hd.Dense(inputs, 4, bias=False), hd.BatchNorm(4), "elu", hd.Dropout(0.2)]

    options = {"seed": 0, "jit": False}
    from_widths = hd.Network(
        np.array([3, 4, 4, 2]), activation="elu", output="tanh", batch_norm=True, residual=True,
        dropout=0.2, **options,
    )  # fmt: skip
    from_layers = hd.Network(
        [*create_block(3), hd.Residual(*create_block(4)), hd.Dense(4, 2), "tanh"], **options
    )
    x, y = generate_data([3, 2], 9)
    assert from_widths.step(x, y) == from_layers.step(x, y)
    assert_close(from_widths.parameters, from_layers.parameters, 0)


def test_default_network_infers_its_widths_from_the_data():
    net = hd.Network(jit=False)
    assert "first training data" in repr(net)
    with pytest.raises(ValueError, match="Call fit first"):
        net.predict([[0.0]])
    with pytest.raises(ValueError, match="classes or counts"):
        net.fit([[0.0], [1.0]], [0, 1])
    net.fit(*generate_data([3, 2], 9), epochs=1)
    shapes = [array.shape for name, array in net.parameters.items() if name.endswith("weight")]
    assert shapes == [(128, 3), (128, 128), (2, 128)]


def test_repr_shows_the_layers():
    net = hd.Network(
        [30, 40, 40, 2], activation=hd.LeakyReLU(0.2), batch_norm=True, residual=True, dropout=0.1,
        standardize=True, l2=1e-4,
    )  # fmt: skip
    net.freeze("dense1")
    assert repr(net).splitlines() == [
        "Network(",
        "  input_scaling",
        "  dense1: 30 -> 40, no bias (frozen)",
        "  batch_norm1",
        "  activation1: leaky_relu, slope 0.2",
        "  dropout1: rate 0.1",
        "  residual1:",
        "    dense2: 40 -> 40, no bias",
        "    batch_norm2",
        "    activation2: leaky_relu, slope 0.2",
        "    dropout2: rate 0.1",
        "  dense3: 40 -> 2",
        "  output: identity",
        "  target_scaling",
        "  loss='quadratic', l2=0.0001, parameters=3_042, backend='numpy', dtype='float32'",
        ")",
    ]


def test_softmax_of_one_output_is_rejected():
    with pytest.raises(ValueError, match="always 1"):
        hd.Network([4, 1], output="softmax")
