"""Layers and optimizers that are defined outside the library work wherever built-in ones do."""

import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import hadamard as hd
from hadamard.equations.layers import Backward, Forward, Layer
from tests.helpers import assert_close, assert_same_parameters, generate_data

X, Y = generate_data([3, 2], 40)
VARIABLES = SimpleNamespace(factor=1.0)


@dataclass(frozen=True)
class Gain(Layer):
    """Multiplies each feature by a trainable factor."""

    width: int

    def parameter_shapes(self):
        return {self.key("scale"): (self.width,)}

    def forward(self, xp, values, a, mode):
        scale = values[self.key("scale")]

        def backward(gradient):
            return Backward(gradient * scale, {self.key("scale"): xp.sum(gradient * a, axis=0)})

        return Forward(a * scale, backward)


@dataclass(frozen=True)
class NoisyProjection(hd.Layer):
    """Changes the width, and has a matrix, a statistic, a tuple field and a random key."""

    inputs: int
    outputs: int
    bounds: tuple[float, float] = (-0.5, 0.5)

    uses_random_key = True

    def parameter_shapes(self):
        return {self.key("weight"): (self.outputs, self.inputs)}

    def statistic_shapes(self):
        return {self.key("steps"): (1,)}

    def initialize(self, context):
        return {self.key("weight"): context.rng.uniform(*self.bounds, (self.outputs, self.inputs))}

    def forward(self, xp, values, a, mode):
        weight, factor, statistics = values[self.key("weight")], VARIABLES.factor, {}
        if mode.training:
            factor = factor + xp.astype(mode.scalars[self.key("key")], a.dtype) / 2**36
            statistics[self.key("steps")] = values[self.key("steps")] + 1

        def backward(gradient):
            gradient = gradient * factor
            return hd.Backward(gradient @ weight, {self.key("weight"): gradient.mT @ a})

        return hd.Forward(a @ weight.mT * factor, backward, statistics)


@dataclass(frozen=True)
class AdaGrad(hd.Optimizer):
    eps: float = 1e-2

    state_names = ("total",)

    def compute_update(self, xp, gradient, state, coefficients):
        total = state["total"] + gradient * gradient
        update = VARIABLES.factor * coefficients["lr"] * gradient / xp.sqrt(total + self.eps)
        return update, {"total": total}


LAYERS = [NoisyProjection(3, 5), "tanh", hd.Residual(hd.Dense(5, 5), Gain(5)), hd.Dense(5, 2)]
CUSTOM_CLASSES = [Gain, NoisyProjection, AdaGrad]


def train_network(net, epochs=2, **arguments):
    net.fit(X, Y, epochs=epochs, batch_size=16, **arguments)
    return net


def test_fit_resume_and_fit_many_agree_with_the_unfused_equations(network_factory, tmp_path):
    optimizer = AdaGrad(hd.Cosine(0.1, 20), eps=0.1)
    expected = train_network(hd.Network(LAYERS, l2=0.01, jit=False, seed=0), 4, optimizer=optimizer)
    net = train_network(network_factory(LAYERS, l2=0.01), optimizer=optimizer)
    net.save(tmp_path / "net")
    backend, jit = net._engine.backend_argument, net._engine.options.jit
    resumed = train_network(
        hd.load(tmp_path / "net", custom=CUSTOM_CLASSES, backend=backend, jit=jit)
    )
    assert_same_parameters(resumed, train_network(net))
    assert_close(net.parameters, expected.parameters, 1e-4)
    assert net.parameters["noisy_projection1.steps"] == 12
    assert (net.parameters["gain1.scale"] != 1).all()

    nets = [network_factory(LAYERS, l2=0.01, seed=seed) for seed in (1, 0)]
    hd.fit_many(nets, X, Y, epochs=4, batch_size=16, optimizer=optimizer)
    assert_close(nets[1].parameters, expected.parameters, 1e-4)


def test_export_to_onnx(network_factory, tmp_path):
    reference = pytest.importorskip("onnx.reference")
    net = train_network(network_factory(LAYERS), optimizer=AdaGrad(0.1))
    net.export_onnx(tmp_path / "net.onnx")
    evaluator = reference.ReferenceEvaluator(str(tmp_path / "net.onnx"))
    [actual] = evaluator.run(None, {"input": X.astype(np.float32)})
    assert_close(actual, net.predict(X), 1e-5)


def test_gradients_and_diagnosis(network_factory):
    net = network_factory(LAYERS, l1=0.01)
    assert hd.check_gradients(net, X, Y) < 1e-6
    per_sample = net.gradients(X, Y, per_sample=True)
    means = {key: gradients.mean(axis=0) for key, gradients in per_sample.items()}
    assert_close(means, net.gradients(X, Y), 1e-5)
    assert [layer.name for layer in net.diagnose(X, Y).layers] == ["dense1", "dense2"]


def test_pickling_pretraining_freezing_and_monitoring():
    net = hd.Network(LAYERS, standardize=True, seed=0)
    assert "noisy_projection1: inputs=3, outputs=5" in repr(net)
    assert list(net.pretrain(X, epochs=1, optimizer=AdaGrad(0.1))) == ["dense1"]
    net.freeze("gain1")
    scale = net.parameters["gain1.scale"]
    train_network(net, optimizer=AdaGrad(0.1), monitor=True)
    np.testing.assert_array_equal(net.parameters["gain1.scale"], scale)
    assert_same_parameters(train_network(pickle.loads(pickle.dumps(net))), train_network(net))


def test_recommendation_preserves_user_defined_layers():
    layers = [hd.Dense(3, 8), *["sigmoid", Gain(8), hd.Dense(8, 8)] * 8, hd.Dense(8, 2)]
    finding = hd.Network(layers, seed=0).diagnose(X, Y).findings[0]
    assert finding.kind == "vanishing"
    assert "instead of each hidden activation" in finding.remedy


def test_a_constant_input_has_no_effect_through_a_layer():
    net, x = hd.Network(LAYERS, standardize=True, seed=0), X * [1, 0, 1]
    net.fit(x, Y, epochs=2)
    np.testing.assert_array_equal(net.predict(X), net.predict(x))


@pytest.mark.parametrize("backend_name", ["numpy", "jax"])
def test_variables_are_read_at_construction_and_at_each_fit(backend_name, monkeypatch):
    pytest.importorskip(backend_name)
    layers = [NoisyProjection(3, 2), hd.Dense(2, 2)]
    first = hd.Network(layers, backend=backend_name, seed=0)
    dense_net = train_network(
        hd.Network([3, 2], backend=backend_name, seed=0), optimizer=AdaGrad(0.1)
    )
    monkeypatch.setattr(VARIABLES, "factor", 3.0)
    second = hd.Network(layers, backend=backend_name, seed=0)
    assert_close(second.predict(X), 3 * first.predict(X), 1e-5)

    monkeypatch.setattr(VARIABLES, "factor", 0.0)
    expected = dense_net.predict(X)
    np.testing.assert_array_equal(train_network(dense_net).predict(X), expected)


@pytest.mark.parametrize("missing", CUSTOM_CLASSES)
def test_load_names_a_missing_class(missing, tmp_path):
    train_network(hd.Network(LAYERS, jit=False), optimizer=AdaGrad(0.1)).save(tmp_path / "net")
    with pytest.raises(ValueError, match=f"called '{missing.__name__}'.*custom="):
        hd.load(tmp_path / "net", custom=[cls for cls in CUSTOM_CLASSES if cls is not missing])


def test_invalid_layer_classes_are_rejected(tmp_path):
    class UndeclaredField(hd.Layer):
        def __init__(self, size):
            self.size = size

    @dataclass(frozen=True)
    class UnprefixedKey(hd.Layer):
        def parameter_shapes(self):
            return {"weight": (2,)}

    @dataclass(frozen=True)
    class Unserializable(Gain):
        function: object = np.tanh

    class ShadowedAttribute(Gain):
        factor = 1.0

        def __init__(self, width, factor):
            super().__init__(width)
            self.factor = factor

    class ListShape(Gain):
        def parameter_shapes(self):
            return {self.key("scale"): [self.width]}

    class WrongInitialKey(Gain):
        def initialize(self, context):
            return {"scale": np.ones(self.width)}

    for layer, message in [
        (ShadowedAttribute(3, 2.0), r"ShadowedAttribute\.factor is not a dataclass field"),
        (ListShape(3), r"list_shape1\.scale has shape \[3\]\. Use a tuple"),
        (WrongInitialKey(3), r"WrongInitialKey\.initialize returned the key 'scale'"),
        (UndeclaredField(2), r"UndeclaredField\.size is not a dataclass field"),
        (NoisyProjection(3, 3, [0, 1]), "not hashable"),
        (UnprefixedKey(), r"self\.key"),
        (Gain(4), "dense1 has input width 3, but the previous layer has output width 4"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            hd.Network([layer, hd.Dense(3, 1)])
    with pytest.raises(TypeError, match="Unserializable cannot be saved: it contains a ufunc"):
        hd.Network([Unserializable(3), hd.Dense(3, 1)]).save(tmp_path / "net")


class DoubledDense(hd.Dense):
    def forward(self, xp, values, a, mode):
        result = super().forward(xp, values, a, mode)
        return Forward(2 * result.output, lambda gradient: result.backward(2 * gradient))


class DoubledBatchNorm(hd.BatchNorm):
    def forward(self, xp, values, a, mode):
        result = super().forward(xp, values, a, mode)
        return Forward(2 * result.output, lambda gradient: result.backward(2 * gradient))


@dataclass(frozen=True)
class ConstantScale(hd.Layer):
    """Has a field `width` that is not a feature count."""

    width: float

    def forward(self, xp, values, a, mode):
        return Forward(a * self.width, lambda gradient: Backward(gradient * self.width))


@dataclass(frozen=True, slots=True)
class ColumnSum(hd.Layer):
    """Declares its widths in slots."""

    inputs: int
    outputs: int = 1

    def forward(self, xp, values, a, mode):
        output = xp.sum(a, axis=1, keepdims=True)
        return Forward(output, lambda gradient: Backward(gradient * xp.ones_like(a)))


@pytest.mark.parametrize(
    "layers",
    [
        [DoubledDense(3, 2), DoubledBatchNorm(2)],
        [hd.Dense(3, 2), ConstantScale(np.float64(0.5))],
        [hd.Dense(3, 4), ColumnSum(4), hd.Dense(1, 2)],
        [hd.Dense(3, 7), Gain(np.int64(7)), hd.Dense(7, 2)],
    ],
    ids=["built_in_subclass", "float_width", "slots", "numpy_integer_width"],
)
def test_layer_variants_have_correct_gradients(network_factory, layers):
    net = train_network(network_factory(layers))
    assert net.predict(X).dtype == net.dtype
    assert hd.check_gradients(net, X, Y) < 1e-6
    per_sample = net.gradients(X, Y, per_sample=True)
    means = {key: gradients.mean(axis=0) for key, gradients in per_sample.items()}
    assert_close(means, net.gradients(X, Y), 1e-5)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("create_result", "message"),
    [
        (lambda a, key: (a, Backward), r"returned tuple\. Return hd\.Forward"),
        (lambda a, key: Forward(a[:, :1], Backward), "output width is 3"),
        (lambda a, key: Forward(a, Backward, {key: a}), "statistic_shapes"),
        (lambda a, key: Forward(a, lambda gradient: gradient), r"Return hd\.Backward"),
        (lambda a, key: Forward(a, lambda gradient: Backward(gradient[:, :1])), "input_gradient"),
        (lambda a, key: Forward(a, Backward), r"no gradient for faulty1\.scale"),
        (
            lambda a, key: Forward(a, lambda gradient: Backward(gradient, {key: a})),
            "over the batch",
        ),
    ],
)
def test_invalid_layer_results_are_rejected(create_result, message, jit):
    class Faulty(Gain):
        def forward(self, xp, values, a, mode):
            return create_result(a, self.key("scale"))

    with pytest.raises((TypeError, ValueError), match=message):
        hd.Network([Faulty(3), hd.Dense(3, 2)], jit=jit).step(X, Y)


def test_invalid_optimizer_classes_are_rejected():
    class StringStateNames(AdaGrad):
        state_names = "total"

    @dataclass(frozen=True, eq=False)
    class UncomparedField(AdaGrad):
        factor: float = 1.0

    class BareUpdate(hd.Optimizer):
        def compute_update(self, xp, gradient, state, coefficients):
            return gradient

    class MissingState(AdaGrad):
        def compute_update(self, xp, gradient, state, coefficients):
            return gradient, {}

    for optimizer_class, message in [
        (StringStateNames, "state_names must be a tuple"),
        (UncomparedField, r"UncomparedField\.factor is ignored by =="),
        (BareUpdate, r"Return \(update, state\)"),
        (MissingState, r"state_names is \['total'\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            hd.Network([3, 2]).step(X, Y, optimizer=optimizer_class(0.1))


def test_numpy_integer_in_a_shape_is_not_the_batch_axis(network_factory):
    def scale_columns(xp, z):
        return z * xp.sum(xp.ones((np.int64(z.shape[1]), np.int64(z.shape[1]))), axis=0)

    activation = hd.Activation(
        "scaled", scale_columns, lambda xp, z, a: scale_columns(xp, xp.ones_like(z))
    )
    net = network_factory([3, 4, 2], activation=activation, dtype="float64")
    expected = hd.Network([3, 4, 2], activation=activation, dtype="float64", jit=False, seed=0)
    assert_close(net.gradients(X, Y), expected.gradients(X, Y), 1e-10)


def test_scalar_parameter_is_saved_and_loaded(tmp_path):
    @dataclass(frozen=True)
    class Shift(hd.Layer):
        def parameter_shapes(self):
            return {self.key("offset"): ()}

        def forward(self, xp, values, a, mode):
            def backward(gradient):
                return hd.Backward(gradient, {self.key("offset"): xp.sum(gradient)})

            return hd.Forward(a + values[self.key("offset")], backward)

    net = hd.Network([Shift(), hd.Dense(3, 2)], seed=0)
    net.fit(X, Y, epochs=1)
    net.save(tmp_path / "net")
    assert_same_parameters(hd.load(tmp_path / "net", custom=[Shift]), net)
