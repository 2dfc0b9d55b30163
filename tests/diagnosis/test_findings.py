"""`diagnose` reports each kind of finding, and the recommended code snippet fixes it."""

import re

import numpy as np
import pytest

import hadamard as hd
from hadamard.diagnosis.recommendations import format_reduced_lr


def create_widths(depth, width=16):
    return [12, *[width] * depth, 4]


def get_code_snippets(finding):
    return re.findall("`([^`]*)`", finding.remedy)


def get_kinds(report):
    return [finding.kind for finding in report.findings]


def initialize_small_weights(rng, shape):
    return rng.normal(0, 0.01, shape)


@pytest.mark.parametrize(
    ("kind", "code_snippet", "input_scale", "options"),
    [
        ("vanishing", 'activation="elu"', 1, {"layers": create_widths(8), "activation": "sigmoid"}),
        (
            "vanishing",
            'init="he"',
            1,
            {"layers": create_widths(4), "init": initialize_small_weights},
        ),
        ("exploding", 'init="he"', 1, {"layers": create_widths(6), "init": "standard_normal"}),
        ("exploding", "batch_norm=True", 1, {"layers": create_widths(14), "residual": True}),
        (
            "saturated",
            'init="xavier"',
            1,
            {"layers": create_widths(5, 64), "activation": "tanh", "init": "standard_normal"},
        ),
        ("saturated", "standardize=True", 300, {"layers": create_widths(2), "activation": "tanh"}),
        ("exploding", "standardize=True", 1e4, {"layers": create_widths(2)}),
        ("vanishing", "standardize=True", 1e-4, {"layers": create_widths(2)}),
        ("non_finite", "standardize=True", 5e37, {"layers": create_widths(2)}),
    ],
)
def test_first_recommendation_makes_network_learn(
    create_classifier, blobs, kind, code_snippet, input_scale, options
):
    x, y = blobs[0] * np.float32(input_scale), blobs[1]
    finding = create_classifier(standardize=False, **options).diagnose(x, y).findings[0]
    assert (finding.kind, get_code_snippets(finding)[0]) == (kind, code_snippet)
    assert ("wrong scale" in finding.remedy) == (input_scale != 1)

    net = create_classifier(**options | eval(f"dict({code_snippet})"))
    assert get_kinds(net.diagnose(x, y)) == []
    net.fit(x, y, epochs=12, batch_size=32, optimizer=hd.SGD(0.03))
    assert np.mean(net.classify(x) == y) > 0.85


@pytest.mark.parametrize(
    "options",
    [
        {"layers": [12, 4]},
        {"layers": create_widths(2), "activation": "sigmoid"},
        {"layers": create_widths(8, 32), "activation": "tanh"},
        {"layers": create_widths(6, 32), "dropout": 0.2},
        {"layers": create_widths(10), "activation": "sigmoid", "batch_norm": True},
        {"layers": create_widths(2, 32), "activation": "sine"},
    ],
)
def test_healthy_networks_have_no_findings_before_or_after_training(
    create_classifier, blobs, options
):
    net = create_classifier(**options)
    assert get_kinds(net.diagnose(*blobs)) == []
    net.fit(*blobs, epochs=10, optimizer=hd.Adam(0.01))
    assert str(net.diagnose(*blobs)).endswith("No findings.")


def test_single_row_does_not_report_dead_units(create_classifier, blobs):
    assert (
        get_kinds(create_classifier(create_widths(3, 32)).diagnose(blobs[0][:1], blobs[1][:1]))
        == []
    )


@pytest.mark.parametrize(
    ("options", "enabled_options"),
    [
        ({"layers": create_widths(40), "batch_norm": True}, ["batch_norm", "init="]),
        ({"layers": create_widths(30), "residual": True, "init": "he"}, ["residual", "init="]),
        (
            {"layers": create_widths(9), "activation": "elu", "init": initialize_small_weights},
            ["elu"],
        ),
        (
            {"layers": create_widths(9), "activation": "sigmoid", "standardize": True},
            ["standardize"],
        ),
    ],
)
def test_enabled_options_are_not_recommended(create_classifier, blobs, options, enabled_options):
    input_scale = 1000 if "standardize" in options else 1
    findings = create_classifier(**options).diagnose(blobs[0] * input_scale, blobs[1]).findings
    assert findings
    for finding in findings:
        assert get_code_snippets(finding)
        assert not any(option in finding.remedy for option in enabled_options)


def test_one_recommendation_covers_two_causes(create_classifier, blobs):
    net = create_classifier(create_widths(6), init="standard_normal", standardize=False)
    finding = net.diagnose(blobs[0] * 1000, blobs[1]).findings[0]
    assert get_code_snippets(finding)[0] == 'standardize=True, init="he"'


def test_unscaled_targets_are_reported(create_classifier, blobs):
    x = blobs[0]
    net = create_classifier([12, 16, 1], loss="quadratic", standardize=False)
    (finding,) = net.diagnose(x, x[:, 0] * 1e5).findings
    assert "the targets" in finding.remedy
    assert get_code_snippets(finding) == ["standardize=True"]


def test_recommendation_for_layer_objects_uses_layer_objects(create_classifier, blobs):
    block = [hd.Dense(16, 16), "sigmoid"]
    net = create_classifier([hd.Dense(12, 16), "sigmoid", *block * 7, hd.Dense(16, 4)])
    (finding,) = net.diagnose(*blobs).findings
    assert (finding.layer, get_code_snippets(finding)) == ("dense1", ['"elu"', "hd.BatchNorm(16)"])


def test_replacing_custom_activation_is_recommended_last(create_classifier, blobs):
    custom_activation = hd.Activation(
        "<custom>", lambda xp, z: xp.tanh(z) / 4, lambda xp, z, a: 0.25 - 4 * a * a
    )
    (finding,) = (
        create_classifier(create_widths(8), activation=custom_activation).diagnose(*blobs).findings
    )
    assert get_code_snippets(finding)[0] == "batch_norm=True"


def test_dead_or_saturated_output_recommends_output_change(create_classifier, blobs):
    net = create_classifier([12, 1], loss="quadratic", output="relu")
    x = -np.sign(net.parameters["dense1.weight"]) * abs(blobs[0])  # z < 0 on every row
    (finding,) = net.diagnose(x, abs(x[:, 0])).findings
    assert (finding.kind, get_code_snippets(finding)) == ("dead", ['output="identity"'])

    net = create_classifier([12, 1], loss="quadratic", output="sigmoid", standardize=False)
    x = np.sign(net.parameters["dense1.weight"]) * (2 + blobs[0] / 4)
    (finding,) = net.diagnose(x, blobs[1] % 2).findings
    assert (finding.kind, get_code_snippets(finding)) == (
        "saturated",
        ['loss="binary_cross_entropy"'],
    )


@pytest.mark.parametrize(
    "bad_parameters",
    [
        {"dense1.bias": np.full(16, -20.0)},
        {"dense2.weight": np.zeros((16, 16))},
        {"dense2.weight": np.full((16, 16), 1e38)},
    ],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_bad_assigned_parameters_recommend_reinitialization(
    create_classifier, blobs, bad_parameters, frozen
):
    (name,) = bad_parameters
    net = create_classifier(create_widths(2))
    net.set_parameters(bad_parameters)
    if frozen:
        net.freeze(name.partition(".")[0])
    finding = net.diagnose(*blobs).findings[0]
    assert "init=" not in finding.remedy
    assert name in get_code_snippets(finding)[0]
    exec(get_code_snippets(finding)[0], {"net": net, "np": np})
    report = net.diagnose(*blobs)
    assert get_kinds(report) == []
    assert not any(layer.frozen for layer in report.layers)


def test_dead_units_after_training_recommend_lower_learning_rate(create_classifier, blobs):
    net = create_classifier(create_widths(3))
    net.fit(*blobs, epochs=5, batch_size=16, optimizer=hd.Adam(2.0))
    finding = net.diagnose(*blobs).findings[0]
    assert finding.kind == "dead"
    assert get_code_snippets(finding) == ["optimizer=hd.Adam(0.001)", 'activation="leaky_relu"']


def test_vanishing_gradient_in_frozen_layers_is_not_reported(create_classifier, blobs):
    net = create_classifier(create_widths(8), activation="sigmoid")
    net.freeze(*(f"dense{index}" for index in range(1, 8)))
    assert get_kinds(net.diagnose(*blobs)) == []


def test_data_that_mismatches_fitted_standardization_is_reported(create_classifier, blobs):
    x, y = blobs
    net = create_classifier(create_widths(2), standardize=True)
    net.step(x, y)
    finding = net.diagnose(x * 1e4, y).findings[0]
    assert "standardize=True" not in finding.remedy
    exec(get_code_snippets(finding)[0], {"net": net, "x": x * 1e4})
    assert get_kinds(net.diagnose(x * 1e4, y)) == []


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (hd.SGD(0.5), hd.SGD(0.05)),
        (hd.SGD(30, momentum=0.9, nesterov=True), hd.SGD(0.01, momentum=0.9, nesterov=True)),
        (hd.AdamW(1.0, 0.1), hd.AdamW(1e-3, 0.1)),
        (hd.Adam(hd.WarmUp(hd.Cosine(1e-3, 100), 10)), hd.Adam(1e-4)),
    ],
)
def test_format_reduced_lr_preserves_other_arguments(optimizer, expected):
    assert eval(format_reduced_lr(optimizer), {"hd": hd}) == expected


def test_initial_plateau_is_reported(create_classifier, blobs):
    net = create_classifier([12, 64, 64, 3], init=initialize_small_weights)
    (finding,) = net.diagnose(blobs[0] / 4, blobs[1] % 3).findings
    assert "plateau" in finding.message
    assert get_code_snippets(finding)[0] == 'init="he"'
