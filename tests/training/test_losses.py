import numpy as np
import pytest

import hadamard as hd
from tests.helpers import collect_state, generate_regression_data

QUANTILE_LEVELS = np.arange(1, 20) / 20


@pytest.mark.parametrize(
    ("loss", "expected_loss", "expected_gradient"),
    [
        ("absolute", (0.5 + 3) / 2, -1),
        ("huber", (0.125 + 2.5) / 2, (-0.5 - 1) / 2),
        ("poisson", 1, (0.5 - 2) / 2),
    ],
)
def test_built_in_losses_match_known_values(
    network_factory, loss, expected_loss, expected_gradient
):
    net = network_factory([3, 1], loss=loss)
    assert net.step(np.zeros((2, 3)), [0.5, 3], optimizer=hd.SGD(1)) == pytest.approx(expected_loss)
    assert net.parameters["dense1.bias"].item() == pytest.approx(-expected_gradient)


def gaussian_loss(xp, a, y):
    mean, log_variance = a[:, 0], a[:, 1]
    return 0.5 * (log_variance + (y[:, 0] - mean) ** 2 * xp.exp(-log_variance))


def gaussian_gradient(xp, a, y):
    residual, precision = a[:, 0] - y[:, 0], xp.exp(-a[:, 1])
    return xp.stack([residual * precision, 0.5 * (1 - residual**2 * precision)], axis=1)


def pinball_gradient(xp, a, y):
    return xp.astype(a > y, a.dtype) - xp.asarray(QUANTILE_LEVELS, dtype=a.dtype)


def pinball_loss(xp, a, y):
    return xp.sum((a - y) * pinball_gradient(xp, a, y), axis=1)


def test_gaussian_loss_learns_mean_and_variance_from_one_column(network_factory):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 4000)
    y = 2 * x + np.exp(x - 1) * rng.standard_normal(len(x))
    net = network_factory([1, 2], loss=hd.Loss("gaussian", gaussian_loss, gaussian_gradient))
    net.fit(x, y, epochs=20, batch_size=500, optimizer=hd.Adam(hd.Cosine(0.2, 160)))
    grid = np.linspace(-1, 1, 5)
    mean, log_variance = net.predict(grid).T
    np.testing.assert_allclose(mean, 2 * grid, atol=0.05)
    np.testing.assert_allclose(np.exp(log_variance / 2), np.exp(grid - 1), rtol=0.05)


def test_pinball_loss_learns_quantiles_of_integer_targets(network_factory):
    # Every target is also a valid class index, and must not be read as one.
    x, y = np.repeat([0, 1], 1000), np.concatenate([np.arange(1000) % 10, np.arange(1000) % 19])
    net = network_factory([1, 19], loss=hd.Loss("pinball", pinball_loss, pinball_gradient))
    net.fit(x, y, epochs=40, batch_size=500, optimizer=hd.Adam(hd.Cosine(1.0, 160)))
    for group, predictions in enumerate(net.predict([0, 1])):
        # The loss can be constant between two integers, so any value in that interval is optimal.
        lower_bounds, upper_bounds = np.quantile(
            y[x == group], [QUANTILE_LEVELS - 0.01, QUANTILE_LEVELS + 0.01], method="inverted_cdf"
        )
        assert (predictions > lower_bounds - 0.1).all()
        assert (predictions < upper_bounds + 0.1).all()


def test_wrong_gradient_is_rejected_unless_check_is_disabled():
    def doubled_gradient(xp, a, y):
        return 2 * gaussian_gradient(xp, a, y)

    net = hd.Network([3, 2], loss=hd.Loss("wrong", gaussian_loss, doubled_gradient), jit=False)
    with pytest.raises(ValueError, match="finite differences"):
        net.fit(*generate_regression_data())
    assert net.steps == 0
    net = hd.Network(
        [3, 2], loss=hd.Loss("unchecked", gaussian_loss, doubled_gradient, check=False), jit=False
    )
    assert len(net.fit(*generate_regression_data(), epochs=2).loss) == 2


def branching_loss(xp, a, y):
    return gaussian_loss(xp, a, y) if xp.all(y < 100) else xp.sum(a, axis=1)


def test_a_loss_that_cannot_be_compiled_changes_nothing():
    net = hd.Network([3, 2], loss=hd.Loss("if", branching_loss, gaussian_gradient))
    before = collect_state(net)
    with pytest.raises(TypeError, match=r"xp\.where"):
        net.fit(*generate_regression_data())
    assert collect_state(net) == before
