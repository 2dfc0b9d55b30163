"""Version 1 files must always load and resume. Never regenerate the fixtures."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import hadamard as hd

FIXTURE_PATH = Path(__file__).parent / "fixtures" / "version_1.safetensors"
CUBE = hd.Activation("cube", lambda xp, z: z * z * z, lambda xp, z, a: 3 * z * z)
X = 10 + 3 * np.sin(np.arange(120.0) ** 2).reshape(40, 3)
Y = X[:, 0] * X[:, 1]
# Computed by the release that wrote the file, continuing from the saved state.
EXPECTED_PREDICTIONS = [119.4023, 96.40134, 51.71517]
EXPECTED_LOSSES = [0.1723038, 0.1471089, 0.1233896]
EXPECTED_VALIDATION_LOSSES = [0.08534297, 0.07825353, 0.07527332]


def test_file_predicts_and_resumes(network_factory):
    net = hd.load(FIXTURE_PATH, backend=network_factory.keywords["backend"], custom=[CUBE])
    assert (net.steps, net.seed, net.dtype) == (8, 2027, "float32")
    assert net.predict(X[:3]).ravel() == pytest.approx(EXPECTED_PREDICTIONS, rel=1e-5)
    history = net.fit(X, Y, epochs=3, batch_size=16, validation=0.2)
    assert history.loss == pytest.approx(EXPECTED_LOSSES, rel=1e-4)
    assert history.validation_loss == pytest.approx(EXPECTED_VALIDATION_LOSSES, rel=1e-4)


def test_pickle_predicts_and_keeps_its_positional_split():
    net = pickle.loads(FIXTURE_PATH.with_suffix(".pickle").read_bytes())
    assert net.predict(X[:3]).ravel() == pytest.approx([102.00988, 99.08092, 102.86456], rel=1e-6)
    for _ in range(2):
        net = pickle.loads(pickle.dumps(net))
    history = net.fit(X[::-1], Y[::-1], epochs=2, batch_size=16, validation=0.2)
    assert history.validation_loss == pytest.approx([0.3056749, 0.2006401], rel=1e-4)


def read_metadata(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def test_file_is_saved_again_unchanged(tmp_path):
    hd.load(FIXTURE_PATH, custom=[CUBE]).save(tmp_path / "resaved")
    assert read_metadata(tmp_path / "resaved") == read_metadata(FIXTURE_PATH)


@pytest.mark.parametrize(
    ("optimizer", "entry"),
    [
        (
            hd.SGD(hd.StepDecay(0.1, 2), 0.5),
            '"kind": "sgd", "lr": {"kind": "step_decay", "lr": 0.1, "every": 2, "factor": 0.1}, '
            '"momentum": 0.5, "nesterov": false',
        ),
        (hd.Adam(0.1), '"kind": "adam", "lr": 0.1, "betas": [0.9, 0.999], "eps": 1e-8'),
        (
            hd.RMSProp(lambda step: 0.1),
            '"kind": "rmsprop", "lr": null, "alpha": 0.99, "eps": 1e-8, "momentum": 0',
        ),
    ],
)
def test_entries_absent_from_the_fixture_are_as_documented(optimizer, entry, tmp_path):
    net = hd.Network([3, 2, 1], activation="elu", jit=False)
    net.step(X / 10, Y / 100, optimizer=optimizer)
    net.save(tmp_path / "net")
    description = json.loads(read_metadata(tmp_path / "net")["network"])
    common_entries = {"weight_decay": 0, "maximize": False}
    assert description["run"]["optimizer"] == json.loads(f"{{{entry}}}") | common_entries
    assert description["architecture"]["hidden"] == {
        "activation": {"kind": "elu"},
        "batch_norm": False,
        "residual": False,
        "dropout": 0,
    }
