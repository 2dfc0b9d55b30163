"""Scores `diagnose` on random networks: python -m bench.diagnosis_score [tuning]

Each network is trained. Its skill score then classifies it as failing or healthy; networks between
the two thresholds are skipped. An untrained copy is diagnosed with a trial, and a failing one is
trained again with `Report.apply`. The thresholds in `diagnosis/` were set on the `tuning` networks,
which use other tasks and another seed than the scored ones.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.metrics import r2_score

import hadamard as hd

EPOCHS, BATCH_SIZE, TRAINING_ROW_COUNT = 100, 64, 1024
# A skill score of 0 is that of the best constant prediction, and 1 is a perfect prediction.
MAX_FAILING_SCORE, MIN_HEALTHY_SCORE, MIN_IMPROVEMENT = 0.2, 0.8, 0.3
SCORED_SEED = 20270110


class Case(NamedTuple):
    task: str
    x: np.ndarray
    y: np.ndarray
    arguments: dict
    optimizer: object


def standardize_columns(array):
    return (array - array.mean(axis=0)) / array.std(axis=0)


def load_tuning_tasks():
    pixels, digits = datasets.load_digits(return_X_y=True)
    x, y = datasets.make_friedman1(1500, noise=0.2, random_state=0)
    return {
        "digits": (pixels / 16, digits),
        "friedman1": (standardize_columns(x), standardize_columns(y)),
        "moons": datasets.make_moons(1500, noise=0.1, random_state=0),
    }


def load_scored_tasks():
    x, y = datasets.make_friedman2(1500, random_state=1)
    roll_points, roll_positions = datasets.make_swiss_roll(1500, noise=0.3, random_state=1)
    blob_points, blob_labels = datasets.make_blobs(
        1500, 30, centers=8, cluster_std=7, random_state=1
    )
    wave_points = np.random.default_rng(1).uniform(-1, 1, (1500, 3))
    wave = np.sin(3 * wave_points[:, 0]) + wave_points[:, 1] * np.abs(wave_points[:, 2])
    return {
        "wave": (wave_points, standardize_columns(wave)),
        "quantiles": datasets.make_gaussian_quantiles(n_samples=1500, n_features=3, random_state=1),
        "friedman2": (standardize_columns(x), standardize_columns(y)),
        "swiss roll": (standardize_columns(roll_points), standardize_columns(roll_positions)),
        "blobs": (standardize_columns(blob_points), blob_labels),
        "circles": datasets.make_circles(1500, noise=0.08, factor=0.5, random_state=1),
    }


def generate_cases(tasks, seed):
    """Yield random configurations indefinitely, with no knowledge of which will train."""
    rng = np.random.default_rng(seed)

    def choose_option(*options):
        return options[rng.integers(len(options))]

    for index in itertools.count():
        task = choose_option(*tasks)
        x, y = tasks[task]
        is_classification = y.dtype.kind == "i"
        hidden_widths = [choose_option(16, 32, 64)] * choose_option(1, 2, 3, 4, 6, 9, 14)
        arguments = {
            "layers": [x.shape[1], *hidden_widths, int(y.max()) + 1 if is_classification else 1],
            "loss": "cross_entropy" if is_classification else "quadratic",
            "activation": choose_option(
                "sigmoid", "sigmoid", "tanh", "relu", "relu", "elu", "gelu"
            ),
            "init": choose_option(
                "auto", "auto", "auto", "auto", "lecun", "standard_normal", initialize_small_weights
            ),
            **choose_option(
                {}, {}, {}, {}, {"batch_norm": True}, {"residual": True}, {"dropout": 0.1}
            ),
            "seed": index,
        }
        input_scale = choose_option(1, 1, 1, 1, 1, 1, 500, 1e-3)
        lr = float(f"{10 ** rng.uniform(-6, 1):.2g}")
        optimizer = choose_option(hd.SGD(lr), hd.SGD(lr, momentum=0.9), hd.Adam(lr))
        yield Case(f"{task} × {input_scale:g}", x * input_scale, y, arguments, optimizer)


def initialize_small_weights(rng, shape):
    return rng.normal(0, 0.01, shape)


def create_network(case):
    return hd.Network(**case.arguments, standardize=False, threads=1)


def compute_skill_score(case, net, fit_options):
    """Train `net`, and return its skill score on the held-out rows."""
    x, y = case.x, case.y
    try:
        net.fit(
            x[:TRAINING_ROW_COUNT],
            y[:TRAINING_ROW_COUNT],
            epochs=EPOCHS,
            progress=False,
            **fit_options,
        )
    except hd.DivergenceError:
        return 0.0
    x, y = x[TRAINING_ROW_COUNT:], y[TRAINING_ROW_COUNT:]
    if y.dtype.kind != "i":
        predicted = net.predict(x).astype(np.float64)
        return max(0.0, r2_score(y, predicted)) if np.isfinite(predicted).all() else 0.0
    majority_fraction = np.bincount(y).max() / len(y)
    return max(0.0, (np.mean(net.classify(x) == y) - majority_fraction) / (1 - majority_fraction))


def count_outcomes(cases, networks_per_class):
    """Count the outcomes on `networks_per_class` failing networks and as many healthy ones.

    "flagged" counts failing networks with a finding, "improved" those of them that the remedy
    improved, and "unflagged" healthy networks with no finding.
    """
    counts = dict.fromkeys(("failing", "flagged", "improved", "healthy", "unflagged"), 0)
    for case in cases:
        if counts["failing"] == counts["healthy"] == networks_per_class:
            return counts
        fit_options = {"optimizer": case.optimizer, "batch_size": BATCH_SIZE}
        initial_score = compute_skill_score(case, create_network(case), fit_options)
        if MAX_FAILING_SCORE <= initial_score <= MIN_HEALTHY_SCORE:
            continue
        outcome = "failing" if initial_score < MAX_FAILING_SCORE else "healthy"
        if counts[outcome] == networks_per_class:
            continue
        x, y = case.x[:TRAINING_ROW_COUNT], case.y[:TRAINING_ROW_COUNT]
        report = create_network(case).diagnose(x, y, progress=False, **fit_options)
        findings = report.findings
        counts[outcome] += 1
        counts["unflagged"] += outcome == "healthy" and not findings
        line = f"{outcome} {initial_score:.2f} {[finding.kind for finding in findings]}"
        if outcome == "failing" and findings:
            improved_score = compute_skill_score(case, *report.apply())
            counts["flagged"] += 1
            counts["improved"] += int(improved_score > initial_score + MIN_IMPROVEMENT)
            line += f", then {improved_score:.2f} with {report.remedies[0].change}"
        print(f"{line}\n    {case.task}, {case.optimizer}, {case.arguments}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="?", choices=["scored", "tuning"], default="scored")
    parser.add_argument(
        "--each", type=int, default=150, help="number of failing networks, and of healthy ones"
    )
    parser.add_argument("--seed", type=int, default=SCORED_SEED, help="seed of the scored networks")
    options = parser.parse_args()
    if options.networks == "tuning":
        cases = generate_cases(load_tuning_tasks(), 0)
    else:
        cases = generate_cases(load_scored_tasks(), options.seed)
    print(count_outcomes(cases, options.each))


if __name__ == "__main__":
    main()
