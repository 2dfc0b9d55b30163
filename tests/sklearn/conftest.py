from pathlib import Path

import pytest

pytest.importorskip("sklearn")


def pytest_collection_modifyitems(items):
    """Many tests here keep `max_iter` small on purpose. `pytest.warns` still sees the warning."""
    marker = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(marker)
