"""Shuffles computed on the GPU are identical to those computed on the host."""

import numpy as np
import pytest

from hadamard.backend import MAX_SORT_SHUFFLE_ROWS, EpochOrder
from hadamard.model.random_streams import get_shuffle_seed, shuffle_rows
from hadamard.program import Field, Outputs, Program


def copy_row(xp, state, batch, scalars):
    return Outputs(rows={"row": batch["row"]})


@pytest.mark.parametrize("seed", [0, 2**62 + 12345, 2**200 + 7])
@pytest.mark.parametrize("row_count", [1, 2, 255, 256, 1000, MAX_SORT_SHUFFLE_ROWS, 8193, 20_001])
def test_epoch_window_matches_host_permutations(network_factory, row_count, seed):
    backend = network_factory([1, 1])._engine.backend
    if not backend.evaluates_epoch_orders:
        pytest.skip("this backend is given the host's order")
    rows = 2 * np.arange(row_count) if seed % 4 == 1 else range(3, 3 + row_count)
    window = range(5 * row_count + row_count // 3, 7 * row_count + row_count // 2)
    expected = np.concatenate([shuffle_rows(rows, seed, epoch) for epoch in (5, 6, 7)])

    fields = (Field("row", (), "uint32"),), (Field("rows", (), "float32"),)
    loop = backend.compile(Program(copy_row, "float32", (), *fields, 1 << 16))
    data = [backend.place(np.arange(2 * row_count + 3), "uint32")]
    order = EpochOrder(rows, get_shuffle_seed(seed), window)
    result = loop(backend.store({}), data, order, np.array([[float(len(window))]]))
    actual = backend.to_numpy(result.rows["row"])
    np.testing.assert_array_equal(actual, expected[row_count // 3 :][: len(window)])
