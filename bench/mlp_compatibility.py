"""Runs the MLP tests of the installed scikit-learn, with our estimators in place of its own.

    python -m bench.mlp_compatibility [PYTEST_OPTIONS]

Some of those tests use private attributes or match exact messages, so they are expected to fail.
"""

import os
import sys
from pathlib import Path

import pytest
from sklearn import neural_network

from hadamard.sklearn import NetworkClassifier, NetworkRegressor


def main():
    neural_network.MLPClassifier, neural_network.MLPRegressor = NetworkClassifier, NetworkRegressor
    test_directory = Path(neural_network.__file__).parent / "tests"
    # The other options keep this project's pytest configuration from applying.
    options = ["-c", os.devnull, "-p", "no:cacheprovider", "--rootdir", str(test_directory)]
    return pytest.main([str(test_directory / "test_mlp.py"), *options, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
