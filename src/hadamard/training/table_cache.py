"""Shares scalar tables among the networks of an ensemble."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hadamard.equations.optimizer import Rate
from hadamard.program import Array
from hadamard.training.compiled_step import CompiledStep


class BatchLayout(NamedTuple):
    """The division of an epoch into batches."""

    batch_count: int
    batch_size: int
    last_batch_size: int


def compute_batch_layout(row_count: int, batch_size: int, min_batch_size: int) -> BatchLayout:
    """Divide `row_count` rows. A last batch below `min_batch_size` joins the previous batch."""
    batch_count = (row_count + batch_size - min_batch_size) // batch_size
    return BatchLayout(batch_count, batch_size, row_count - (batch_count - 1) * batch_size)


class _CacheEntry(NamedTuple):
    key: object
    tables: dict[float | None, Array]  # by constant learning rate; None stands for a schedule


class TableCache:
    """Caches the tables of the last request. Networks with equal optimizers get the same array.

    `sweep_lrs` are the learning rates of networks that request their tables in lockstep. When two
    of the constant ones are requested for the same steps, all their tables are computed at once.
    """

    def __init__(self, sweep_lrs: Iterable[Rate] = ()) -> None:
        self._sweep_lrs = list({lr for lr in sweep_lrs if not callable(lr)})
        # One attribute, so that concurrent jobs read and replace the key and tables atomically.
        self._entry = _CacheEntry(key=None, tables={})

    def get_table(
        self,
        compiled_step: CompiledStep,
        first_step: int,
        layout: BatchLayout,
        batch_indices: range,
    ) -> Array:
        """Return the scalar table for `batch_indices`, which may span several epochs."""
        key = compiled_step.table_key, first_step, layout, batch_indices
        entry = self._entry
        if not compiled_step.has_pure_lr or key != entry.key:
            entry = self._entry = _CacheEntry(key, tables={})
        tables = entry.tables
        lr = None if callable(compiled_step.optimizer.lr) else compiled_step.optimizer.lr
        if lr in tables:
            return tables[lr]

        step_count = len(batch_indices)
        batch_sizes = np.full(step_count, layout.batch_size)
        last_batch_index = layout.batch_count - 1 - batch_indices.start
        batch_sizes[last_batch_index :: layout.batch_count] = layout.last_batch_size
        if tables and lr in self._sweep_lrs:
            lr_column = np.array(self._sweep_lrs)[:, None]
            stacked = compiled_step.compute_table(first_step, step_count, batch_sizes, lr_column)
            tables.update(zip(self._sweep_lrs, stacked, strict=True))
        else:
            tables[lr] = compiled_step.compute_table(first_step, step_count, batch_sizes)
        return tables[lr]
