"""Runs a read-only program over any number of rows, in chunks that bound its memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hadamard.backend import Chunk, Loop, Result, RowIndices, run_chunk
from hadamard.equations.sparse import INDICES_FIELD, SparseInput
from hadamard.equations.term_model import add_terms
from hadamard.inputs.arrays import get_namespace
from hadamard.inputs.loader import DataLoader
from hadamard.program import Array, Arrays, Field, Function, Program
from hadamard.runtime.engine import Engine, StateSpec, TrainState

_MIN_QUERY_ROWS = 4096  # the reduced batch capacity of a wide network on a device
_MIN_SPARSE_ROWS, _MAX_SPARSE_ELEMENTS = 16, 1 << 25


class Query(NamedTuple):
    """A compiled read-only program."""

    loop: Loop
    capacity: int  # the maximum number of rows in a batch
    chunk_rows: int  # the maximum number of rows in one call of `loop`


def compile_program(
    engine: Engine,
    spec: StateSpec,
    function: Function,
    batch: tuple[Field, ...],
    scalars: Sequence[Field],
    capacity: int,
    is_single_batch: bool = False,
) -> Loop:
    """Compile `function` for the state of `spec`. The scalar "rows" precedes `scalars`."""
    if batch[0].name == INDICES_FIELD:
        function = SparseInput(function, spec.model.inputs)
    state = tuple(Field(name, shape, engine.dtype) for name, shape in spec.shapes.items())
    all_scalars = (Field("rows", (), engine.dtype), *scalars)
    weight_field = getattr(function, "weight_field", None)
    return engine.compile(
        Program(
            function,
            engine.dtype,
            state,
            batch,
            all_scalars,
            capacity,
            weight_field,
            is_single_batch,
        )
    )


def compile_query(
    engine: Engine,
    spec: StateSpec,
    loader: DataLoader,
    query_class: Callable[..., Function],
    *arguments: Hashable,
    scalars: tuple[Field, ...] = (),
) -> Query:
    """Compile `query_class(model, *arguments)` for the fields of `loader`, and cache it."""
    key = (query_class, arguments, loader.fields, loader.terms)
    query = spec.cache.get(key)
    if query is not None:
        return query
    model, backend = spec.model, engine.backend
    max_width = max(max(layer.inputs, layer.outputs) for layer in model.dense_layers)
    capacity = backend.inference_batch_size
    if backend.has_device_memory and capacity * max_width > backend.max_chunk_elements:
        capacity = min(capacity, _MIN_QUERY_ROWS)
    if loader.slot_count:  # a backend may gather a row of weights for each slot
        slot_elements = loader.slot_count * model.dense_layers[0].outputs
        capacity = min(capacity, max(_MIN_SPARSE_ROWS, _MAX_SPARSE_ELEMENTS // slot_elements))
    function = query_class(add_terms(model, loader.terms), *arguments)
    loop = compile_program(engine, spec, function, loader.fields, scalars, capacity)
    max_rows = min(
        backend.max_chunk_multiply_adds / model.multiply_add_count,
        backend.max_chunk_elements / max_width,
    )
    batch_count = max(1, int(max_rows // capacity))
    query = spec.cache[key] = Query(loop, capacity, chunk_rows=capacity * batch_count)
    return query


def iter_chunks(
    query: Query,
    train_state: TrainState,
    loader: DataLoader,
    row_indices: RowIndices | None = None,
    *scalars: float,
) -> Iterator[Chunk]:
    """Yield the chunks that run `query` on `row_indices`, by default on all rows."""
    if row_indices is None:
        row_indices = range(loader.row_count)
    chunk_rows = query.chunk_rows
    if not loader.backend_arrays:
        chunk_rows = min(chunk_rows, loader.max_block_rows)
    for start in range(0, len(row_indices), chunk_rows):
        chunk_indices = row_indices[start : start + chunk_rows]
        scalar_table = create_scalar_table(len(chunk_indices), query.capacity, scalars)
        yield Chunk(query.loop, train_state.state, *loader.load_rows(chunk_indices), scalar_table)


def iter_results(
    query: Query,
    train_state: TrainState,
    loader: DataLoader,
    row_indices: RowIndices | None = None,
    *scalars: float,
) -> Iterator[Result]:
    """Yield the result of `query` for each chunk of `row_indices`, by default of all rows."""
    return map(run_chunk, iter_chunks(query, train_state, loader, row_indices, *scalars))


@lru_cache(maxsize=256)
def create_scalar_table(row_count: int, capacity: int, scalars: tuple[float, ...]) -> Array:
    """Return one table row for each batch: the batch size, then `scalars`."""
    full_batch_count, remainder = divmod(row_count, capacity)
    table_rows = [(capacity, *scalars)] * full_batch_count
    if remainder:
        table_rows.append((remainder, *scalars))
    return np.array(table_rows, np.float64)


def compute_row_outputs(
    query: Query, train_state: TrainState, loader: DataLoader, *scalars: float
) -> Arrays:
    """Return the per-row results of `query` for all rows."""
    row_count = loader.row_count
    # One chunk bypasses the iterators, which would make a short call about 20% slower.
    if loader.backend_arrays and row_count <= query.chunk_rows:
        scalar_table = create_scalar_table(row_count, query.capacity, scalars)
        result = query.loop(
            train_state.state, loader.backend_arrays, range(row_count), scalar_table
        )
        return result.rows
    return _concatenate_rows(iter_results(query, train_state, loader, None, *scalars), loader)


def compute_rows_and_totals(
    query: Query, train_state: TrainState, loader: DataLoader, dtype: str
) -> tuple[Arrays, dict[str, Array]]:
    """Return the per-row results of `query` for all rows, and the sums of its totals."""
    row_count = loader.row_count
    if loader.backend_arrays and row_count <= query.capacity:  # as in `compute_row_outputs`
        scalar_table = create_scalar_table(row_count, query.capacity, ())
        result = query.loop(
            train_state.state, loader.backend_arrays, range(row_count), scalar_table
        )
        return result.rows, {name: array[0, ...] for name, array in result.totals.items()}
    sums: dict[str, Array] = {}

    def add_totals(result: Result) -> Result:
        for name, total in sum_totals(iter([result])).items():
            sums[name] = sums.get(name, 0) + total
        return result

    rows = _concatenate_rows(map(add_totals, iter_results(query, train_state, loader)), loader)
    return rows, {name: np.asarray(total, dtype) for name, total in sums.items()}


def _concatenate_rows(results: Iterator[Result], loader: DataLoader) -> Arrays:
    """Concatenate `results`. If the backend preallocates the output, the overhead is one chunk."""
    first_chunk = next(results).rows
    start = next(iter(first_chunk.values())).shape[0]
    if start == loader.row_count:
        return first_chunk
    outputs: dict[str, Array] = {
        name: loader.backend.allocate_rows((loader.row_count, *array.shape[1:]), array)
        for name, array in first_chunk.items()
    }
    if any(array is None for array in outputs.values()):
        chunks = [first_chunk, *(result.rows for result in results)]
        for name, array in first_chunk.items():
            outputs[name] = get_namespace(array).concat([chunk[name] for chunk in chunks])
        return outputs
    for name in outputs:
        outputs[name] = loader.backend.write_rows(outputs[name], 0, first_chunk[name])
    del first_chunk
    for result in results:
        for name, array in result.rows.items():
            outputs[name] = loader.backend.write_rows(outputs[name], start, array)
        start += len(array)
    return outputs


def sum_totals(results: Iterator[Result]) -> dict[str, Array]:
    """Sum each of the totals in `results` over all batches, in float64."""
    sums: dict[str, Array] = {}
    for result in results:
        for name, array in result.totals.items():
            sums[name] = sums.get(name, 0) + np.sum(array, axis=0, dtype=np.float64)
    return sums
