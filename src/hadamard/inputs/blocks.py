"""Regroups a user's blocks of rows into buffers of a fixed length, on a background thread."""

__lazy_modules__ = ["concurrent.futures"]

import concurrent.futures
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

from hadamard.backend import Backend
from hadamard.inputs.arrays import convert_to_array, copy_to_host
from hadamard.inputs.data import BatchFields, DataSpec, check_dense
from hadamard.inputs.features import Labels, get_column_labels, validate_features
from hadamard.inputs.targets import convert_targets, reorder_target_columns
from hadamard.program import Array

LOADER_THREAD_PREFIX = "hadamard-loader"
_BUFFER_ELEMENTS, _MAX_BUFFER_ROWS = 1 << 22, 1 << 17


def is_block_source(x: Any) -> bool:
    """Return whether `x` provides blocks of rows, rather than the rows of an array or a frame."""
    if isinstance(x, list | tuple):
        first = x[0] if x else None
        return isinstance(first, list | tuple) and bool(first) and hasattr(first[0], "__len__")
    is_array = any(hasattr(x, name) for name in ("shape", "__array__", "collect"))
    return (callable(x) or isinstance(x, Iterable)) and not (is_array or isinstance(x, str | dict))


class BlockReader:
    """Each buffer has "x", "y" and perhaps "weights", as NumPy arrays that only the caller owns.

    Every buffer but an epoch's last is a whole number of batches, and its length does not depend on
    those of the blocks.
    """

    def __init__(
        self, source: Any, backend: Backend, dtype: str, spec: DataSpec | None, batch_size: int
    ) -> None:
        self._source, self._backend, self._dtype = source, backend, dtype
        self._batch_size = batch_size
        self._input_count = spec.model.inputs if spec else None
        self.columns: Labels | None = spec.columns if spec else None
        self.target_columns: Labels | None = spec.target_columns if spec else None
        self._shapes: dict[str, tuple[int, ...]] = {}  # of a row, from the first block
        self._pool = concurrent.futures.ThreadPoolExecutor(1, LOADER_THREAD_PREFIX)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def iter_buffers(self) -> Iterator[BatchFields]:
        """Yield the buffers of one epoch. The next one loads while the caller uses the last."""
        buffers = self._regroup_blocks()
        future = self._pool.submit(next, buffers, None)
        while (buffer := future.result()) is not None:
            future = self._pool.submit(next, buffers, None)
            yield buffer

    def _regroup_blocks(self) -> Generator[BatchFields]:
        buffer: BatchFields = {}
        filled_count = 0
        for block in self._iter_blocks():
            row_elements = block["x"].shape[1] + block["y"].shape[1]
            max_rows = min(_BUFFER_ELEMENTS // row_elements, _MAX_BUFFER_ROWS)
            length = max(1, max_rows // self._batch_size) * self._batch_size
            capacity = length + 2  # the extra rows keep a last batch of one row from being alone
            start = 0
            while start < len(block["x"]):
                count = min(capacity - filled_count, len(block["x"]) - start)
                for name, array in block.items():
                    buffer[name] = _ensure_dtype(buffer.get(name), array, capacity, filled_count)
                    buffer[name][filled_count : filled_count + count] = array[start : start + count]
                start, filled_count = start + count, filled_count + count
                if filled_count == capacity:
                    full_buffer, buffer, filled_count = buffer, {}, capacity - length
                    for name, array in full_buffer.items():
                        buffer[name] = np.empty_like(array)
                        buffer[name][:filled_count] = array[length:]
                    yield {name: array[:length] for name, array in full_buffer.items()}
        if not filled_count:
            raise ValueError(
                "x provided no rows for this epoch. If it is a function or an iterable, it must "
                "create a new iterator for each epoch."
            )
        yield {name: array[:filled_count] for name, array in buffer.items()}

    def _iter_blocks(self) -> Iterator[BatchFields]:
        source = self._source
        for index, block in enumerate(source if isinstance(source, Iterable) else source()):
            try:
                if not (isinstance(block, tuple | list) and len(block) in (2, 3)):
                    raise TypeError(
                        "A block must be (x, y) or (x, y, sample_weight), not this "
                        f"{type(block).__name__}."
                    )
                if getattr(block[0], "shape", ())[:1] == (0,):
                    continue
                with self._backend.activate():
                    fields = self._convert_block(*block)
            except (TypeError, ValueError) as error:
                error.args = (f"In block {index} of x: {error}",)
                raise
            yield fields

    def _convert_block(self, x: Any, y: Any, sample_weight: Any = None) -> BatchFields:
        backend, dtype = self._backend, self._dtype
        check_dense(x, "training on blocks")
        if not self._shapes:
            self.columns = self.columns or get_column_labels(x)
            labels = get_column_labels(y, "y") or ()
            self.target_columns = self.target_columns or (labels if len(labels) > 1 else None)
        x = validate_features(x, self._input_count, self.columns, dtype, backend, True)
        if self.target_columns:
            y = reorder_target_columns(y, self.target_columns, backend)
        arrays = {"x": x, "y": convert_targets(y, x.shape[0], dtype, backend)}
        if sample_weight is not None:
            arrays["weights"] = convert_to_array(sample_weight, "sample_weight", backend)
        fields = {name: copy_to_host(array, backend) for name, array in arrays.items()}
        if "weights" in fields:
            fields["weights"] = fields["weights"].reshape(-1)
            if len(fields["weights"]) != x.shape[0]:
                raise ValueError(
                    f"x has {x.shape[0]} rows, but sample_weight has {len(fields['weights'])}."
                )
        shapes = {name: array.shape[1:] for name, array in fields.items()}
        self._shapes, self._input_count = self._shapes or shapes, x.shape[1]
        if shapes != self._shapes:
            raise ValueError(
                f"Its row shapes are {shapes}, but those of the first block are {self._shapes}."
            )
        return fields


def _ensure_dtype(buffer: Array | None, block: Array, capacity: int, filled_count: int) -> Array:
    """Return `buffer`, or a new one with its first `filled_count` rows that can hold `block`."""
    if buffer is not None and np.can_cast(block.dtype, buffer.dtype):
        return buffer
    dtype = np.result_type(block, block if buffer is None else buffer)
    new_buffer = np.empty((capacity, *block.shape[1:]), dtype)
    if buffer is not None:
        new_buffer[:filled_count] = buffer[:filled_count]
    return new_buffer
