"""Measures the estimators' time and memory on synthetic data, one case per process.

    python -m bench.estimator_costs rows 1000000
    python -m bench.estimator_costs sparse hadamard      # or mlp
    python -m bench.estimator_costs latency

The peak memory is that of the whole process, on Linux, and includes the imports and the data.
"""

import argparse
import resource
import time
import timeit
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.neural_network import MLPClassifier

from bench.tables import create_mlp
from hadamard.sklearn import NetworkClassifier, NetworkRegressor


def generate_table(row_count):
    """Return ten numeric and two text columns, and a noisy nonlinear target."""
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=(row_count, 10)), rng.integers(0, 8, (2, row_count))
    frame = pd.DataFrame(x).add_prefix("x")
    frame["shop"], frame["color"] = np.array(list("abcdefgh"))[codes]
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + codes[0] % 3 + rng.normal(0, 0.5, row_count)
    return frame, y


def generate_documents(row_count, word_count=100_000, length=150, class_count=4):
    """Return TF-IDF rows with Zipf word frequencies, a tenth of whose words depend on the class."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, class_count, row_count)
    words = (word_count ** rng.random((row_count, length))).astype(np.int32)
    topic_words = words[:, : length // 10]
    topic_words[:] = (topic_words + 1000 * labels[:, None]) % word_count
    row_indices = np.repeat(np.arange(row_count), length)
    shape = row_count, word_count
    counts = sparse.csr_array((np.ones(words.size), (row_indices, words.ravel())), shape)
    return TfidfTransformer().fit_transform(counts), labels


def report_fit(model, x, y, test_row_count):
    x_train, y_train = x[:-test_row_count], y[:-test_row_count]
    start = time.perf_counter()
    model.fit(x_train, y_train)
    seconds = time.perf_counter() - start
    score = model.score(x[-test_row_count:], y[-test_row_count:])
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{seconds:.1f} s, {model.n_iter_} epochs, {megabytes:,.0f} MB, score {score:.3f}")


def report_latency():
    frame, y = generate_table(5000)
    for name, model in (("MLP", create_mlp(frame, False, 0)), ("hadamard", NetworkRegressor())):
        predict_row = partial(model.fit(frame, y).predict, frame[:1])
        seconds = min(timeit.repeat(predict_row, number=100, repeat=5)) / 100
        print(f"{name}: {1000 * seconds:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases = parser.add_subparsers(dest="case", required=True)
    cases.add_parser("rows").add_argument("row_count", type=int)
    sparse_parser = cases.add_parser("sparse")
    sparse_parser.add_argument("library", choices=["hadamard", "mlp"])
    sparse_parser.add_argument("--max-iter", type=int)
    cases.add_parser("latency")
    arguments = parser.parse_args()
    if arguments.case == "rows":
        model = NetworkRegressor(random_state=0)
        report_fit(model, *generate_table(arguments.row_count + 5000), 5000)
    elif arguments.case == "sparse":
        model = (MLPClassifier if arguments.library == "mlp" else NetworkClassifier)(random_state=0)
        model.max_iter = arguments.max_iter or model.max_iter
        report_fit(model, *generate_documents(22_000), 2000)
    else:
        report_latency()


if __name__ == "__main__":
    main()
