"""Layer-wise pretraining with `Network.pretrain`."""

import numpy as np
import pytest

import hadamard as hd


def get_changed_parameter_names(initial_parameters, net):
    return {
        name for name, array in net.parameters.items() if (array != initial_parameters[name]).any()
    }


def test_pretrain_updates_hidden_layers_equally_on_every_backend(
    network_factory, create_classifier, blobs
):
    x, options = blobs[0][:128], {"activation": "sigmoid", "loss": "cross_entropy"}
    net, reference = (
        network_factory([12, 8, 8, 4], **options),
        create_classifier([12, 8, 8, 4], **options),
    )
    initial_parameters = net.parameters
    histories = net.pretrain(x, epochs=3, batch_size=32)
    reference.pretrain(x, epochs=3, batch_size=32)
    assert list(histories) == ["dense1", "dense2"]
    assert all(history.loss[-1] < history.loss[0] for history in histories.values())
    assert get_changed_parameter_names(initial_parameters, net) == set(initial_parameters) - {
        "dense3.weight",
        "dense3.bias",
    }
    assert net.steps == 0
    for name, array in reference.parameters.items():
        np.testing.assert_allclose(net.parameters[name], array, atol=1e-4)


def test_pretrain_makes_five_sigmoid_layers_trainable(create_classifier, blobs):
    def measure_accuracy(pretrained):
        net = create_classifier([12, *[16] * 5, 4], activation="sigmoid")
        if pretrained:
            net.pretrain(blobs[0], epochs=25, batch_size=64, optimizer=hd.Adam(0.02))
        net.fit(*blobs, epochs=20, batch_size=32, optimizer=hd.SGD(0.2))
        return np.mean(net.classify(blobs[0]) == blobs[1])

    assert measure_accuracy(pretrained=False) < 0.4
    assert measure_accuracy(pretrained=True) > 0.8


def test_batch_norm_dropout_and_residual_blocks_are_pretrained(create_classifier, blobs):
    net = create_classifier([12, 8, 8, 4], batch_norm=True, dropout=0.1, residual=True)
    initial_parameters = net.parameters
    assert list(net.pretrain(blobs[0], epochs=1)) == ["dense1", "dense2"]
    assert get_changed_parameter_names(initial_parameters, net) == set(initial_parameters) - {
        "dense3.weight",
        "dense3.bias",
    }


def test_frozen_layers_only_encode(create_classifier, blobs):
    net = create_classifier([12, 8, 8, 4], batch_norm=True)
    net.freeze("dense1", "batch_norm1", "batch_norm2")
    initial_parameters = net.parameters
    assert list(net.pretrain(blobs[0], epochs=1)) == ["dense2"]
    assert get_changed_parameter_names(initial_parameters, net) == {"dense2.weight"}


def test_pretrain_fits_input_scaling_but_not_target_scaling(create_classifier, blobs):
    x = blobs[0].astype(np.float64)
    scaled, unscaled = (
        create_classifier([12, 8, 1], loss="quadratic", standardize=standardize, dtype="float64")
        for standardize in (True, False)
    )
    scaled.pretrain(x * 1000 + 5, epochs=2)
    unscaled.pretrain((x - x.mean(0)) / x.std(0), epochs=2)
    np.testing.assert_allclose(
        *(net.parameters["dense1.weight"] for net in (scaled, unscaled)), 1e-6
    )

    scaled.fit(x[:20] * 1000 + 5, x[:20, 0] + 70, epochs=1)
    np.testing.assert_allclose(scaled.parameters["input_scaling.deviation"], x.std(0) * 1000)
    np.testing.assert_allclose(scaled.parameters["target_scaling.mean"], x[:20, 0].mean() + 70)


def test_pretrain_records_column_names(create_classifier, blobs):
    pandas = pytest.importorskip("pandas")
    frame, net = (
        pandas.DataFrame(blobs[0], columns=list("abcdefghijkl")),
        create_classifier([12, 8, 4]),
    )
    net.pretrain(frame, epochs=1)
    np.testing.assert_array_equal(net.predict(frame[frame.columns[::-1]]), net.predict(frame))


def test_pretrain_does_not_set_the_network_optimizer(create_classifier, blobs):
    pretrained, copy = create_classifier([12, 8, 4]), create_classifier([12, 8, 4])
    pretrained.pretrain(blobs[0], epochs=1, optimizer=hd.SGD(0.01))
    copy.set_parameters(pretrained.parameters)
    assert pretrained.fit(*blobs, epochs=2).loss == copy.fit(*blobs, epochs=2).loss


def test_failure_leaves_parameters_unchanged(create_classifier, blobs):
    x, net = blobs[0], create_classifier([12, 8, 8, 4], standardize=True)
    initial_parameters, learning_rates = net.parameters, iter([0.01] * 50)
    with pytest.raises(hd.DivergenceError, match="at dense2, and the network is unchanged"):
        net.pretrain(x, optimizer=hd.SGD(lambda step: next(learning_rates, 1e9)))
    with pytest.raises(ValueError, match="columns"):
        net.pretrain(x[:, :5])
    with pytest.raises(ValueError, match="maximize"):
        net.pretrain(x, optimizer=hd.SGD(0.1, maximize=True))
    with pytest.raises(TypeError, match="optimizer"):
        net.pretrain(x, optimizer="adam")
    assert get_changed_parameter_names(initial_parameters, net) == set()


def test_network_without_trainable_hidden_layer_is_rejected(create_classifier, blobs):
    frozen = create_classifier([12, 8, 4])
    frozen.freeze("dense1")
    for net in (frozen, create_classifier([12, 4])):
        with pytest.raises(ValueError, match="nothing to pretrain"):
            net.pretrain(blobs[0])
    with pytest.raises(ValueError, match="give the widths"):
        create_classifier().pretrain(blobs[0])
