"""`from_torch` and `to_torch`. These need PyTorch, which the bench group installs."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest

import hadamard as hd

torch = pytest.importorskip("torch")
nn = torch.nn

X = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)


def run_module(module, x):
    with torch.no_grad():
        return module(torch.from_numpy(x)).numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def create_module():
    """Return a module with every supported kind, and with running statistics that are not 0."""
    torch.manual_seed(0)
    activations = [
        *(nn.GELU(), nn.GELU("tanh"), nn.ELU(), nn.SiLU(), nn.Softplus(), nn.LeakyReLU(0.2)),
        *(nn.Tanh(), nn.Sigmoid(), nn.ReLU(inplace=True), nn.Softmax(1), nn.Identity()),
    ]
    module = nn.Sequential(
        nn.Flatten(),
        nn.Linear(5, 8, bias=False),
        nn.BatchNorm1d(8, eps=1e-3, momentum=0.3),
        nn.Dropout(0.25),
        nn.LayerNorm(8, eps=1e-4),
        *(nn.Sequential(nn.Linear(8, 8), activation) for activation in activations),
        nn.Linear(8, 3),
    )
    module(torch.from_numpy(X))
    return module.eval()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_imported_layer_matches_the_module(dtype):
    module, x = create_module().to(getattr(torch, dtype)), X.astype(dtype)
    net = hd.from_torch(module, loss="quadratic")
    assert net.dtype == dtype
    tolerance = 1e-6 if dtype == "float32" else 1e-12
    for index in range(11):
        expected = run_module(module[: 6 + index], x)
        actual = net.predict(x, layer=f"dense{index + 2}")
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    assert_close(net.predict(x), run_module(module, x))
    assert_close(run_module(net.to_torch(), x), run_module(module, x))


@pytest.mark.parametrize(
    ("loss", "activation"),
    [
        ("cross_entropy", nn.Softmax(1)),
        ("binary_cross_entropy", torch.sigmoid),
        ("poisson", torch.exp),
    ],
)
def test_module_output_precedes_the_activation_of_the_loss(loss, activation):
    module = nn.Sequential(nn.Linear(5, 3), nn.Tanh())
    net = hd.from_torch(module, loss=loss, jit=False)
    assert_close(net.predict(X), run_module(lambda x: activation(module(x)), X))
    assert_close(run_module(net.to_torch(), X), run_module(module, X))


def test_training_continues_as_in_torch():
    module = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
    module[0].requires_grad_(False)
    x, y = 1000 * X, np.arange(40) % 3  # on which a new network would enable `standardize`
    net = hd.from_torch(module, loss="cross_entropy")
    net.fit(x, y, optimizer=hd.SGD(0.1), epochs=1, batch_size=40)
    nn.functional.cross_entropy(module(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    exported = net.to_torch()
    for actual, expected in zip(exported.parameters(), module.parameters(), strict=True):
        assert_close(actual.detach(), expected.detach())
        assert actual.requires_grad == expected.requires_grad


def test_conversions_share_no_memory_and_keep_the_random_state():
    module = nn.Sequential(nn.Linear(5, 1))
    net, random_state = hd.from_torch(module, loss="quadratic"), torch.get_rng_state()
    expected = net.predict(X)
    for parameter in (*module.parameters(), *net.to_torch().parameters()):
        parameter.detach().zero_()
    assert np.array_equal(net.predict(X), expected)
    assert torch.equal(torch.get_rng_state(), random_state)


@dataclass(frozen=True)
class Gain(hd.Layer):
    width: int

    def parameter_shapes(self):
        return {self.key("scale"): (self.width,)}

    def forward(self, xp, values, a, mode):
        return a * values[self.key("scale")]


SQUARE = hd.Activation("square", lambda xp, z: z * z)
UNIT_X = np.random.default_rng(0).uniform(size=(40, 2)).astype(np.float32)
NETWORKS = {
    "residual": ({"layers": [5, 8, 8, 1], "residual": True, "batch_norm": True}, X),
    "standardize": ({"layers": [5, 8, 1], "standardize": True}, 30 * X + 5),
    "offsets": ({"layers": [5, 8, 1], "standardize": True}, 1.7e9 + X.astype(np.float64)),
    "user code": ({"layers": [hd.Dense(5, 4), SQUARE, Gain(4), hd.Dense(4, 1), "exp"]}, X / 9),
    "sine": ({"layers": [hd.FourierFeatures(2, 4, 0.1), hd.Sine(2), hd.Dense(4, 1)]}, UNIT_X),
    "hash grid": ({"layers": [hd.HashGrid(2, 3, table_size=512), hd.Dense(6, 1)]}, UNIT_X),
    "embedding": ({"layers": [hd.Embedding((3, 3), 2), hd.Dense(4, 1)]}, np.floor(3 * UNIT_X)),
}


@pytest.mark.parametrize(("arguments", "x"), NETWORKS.values(), ids=NETWORKS)
def test_round_trip_keeps_predictions_and_gradients(arguments, x):
    net, y = hd.Network(**arguments, seed=0, jit=False), X[:, :1]
    net.fit(x, y, optimizer=hd.Adam(0.01), epochs=3)
    module = net.to_torch()
    assert_close(run_module(module, x), net.predict(x))
    assert_close(hd.from_torch(module, loss="quadratic", jit=False).predict(x), net.predict(x))
    module(torch.from_numpy(x)).sum().backward()
    assert all(each.grad.any() for each in module.parameters() if each.requires_grad)


def test_embedding_is_imported():
    module = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 2))
    indices = np.arange(7)
    assert_close(hd.from_torch(module, loss="huber").predict(indices), run_module(module, indices))


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


LINEAR = nn.Linear(4, 4)
HOOKED, PARTLY_FROZEN = copy.deepcopy(LINEAR), copy.deepcopy(LINEAR)
HOOKED.register_forward_hook(lambda module, inputs, output: 2 * output)
PARTLY_FROZEN.bias.requires_grad_(False)


@pytest.mark.parametrize(
    ("child", "message"),
    [
        (nn.Conv1d(1, 1, 3), r"module\[1\], a Conv1d.* not supported"),
        (nn.Sequential(nn.PReLU()), r"module\[1\]\[0\], a PReLU"),
        (Skip(nn.ReLU()), "a Skip"),
        (nn.ELU(2.0), r"ELU\(alpha=2.0\)"),
        (nn.Softplus(beta=2), "beta=2"),
        (nn.Softmax(0), "dim=0"),
        (nn.BatchNorm1d(4, affine=False), "only with affine=True"),
        (nn.BatchNorm1d(4, momentum=None), "with momentum=None"),
        (nn.LayerNorm(4, bias=False), "only with bias=True"),
        (nn.LayerNorm((2, 2)), r"normalized_shape=\(2, 2\)"),
        (LINEAR, r"shares a parameter with module\[0\]"),
        (HOOKED, "forward hooks"),
        (PARTLY_FROZEN, "only some of its parameters"),
        (nn.Softmax(1), r"a second time. Pass module\[:-1\]"),
    ],
)
def test_unsupported_module_is_named(child, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hd.from_torch(nn.Sequential(LINEAR, child), loss="cross_entropy")


def test_module_as_layers_points_to_from_torch():
    with pytest.raises(TypeError, match=r"hd\.from_torch"):
        hd.Network(nn.Sequential(LINEAR))
