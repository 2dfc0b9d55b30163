"""The read and write sets of a program, found by abstract evaluation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hadamard.program import Arrays, Outputs, Program, Shape

_SENTINEL_OFFSET = 1_000_003


class ProgramInfo(NamedTuple):
    written_names: tuple[str, ...]  # the state entries that are written
    read_only_names: tuple[str, ...]  # the state entries that are read and not written
    abstract_totals: Arrays  # the shape and dtype of each entry of `Outputs.totals`
    returns_rows: bool
    has_scatter: bool
    reduces_batch: bool  # if False, a batch can be padded with rows whose results are discarded


def analyze_program(program: Program) -> ProgramInfo:
    # A batch size that no other axis has identifies the batch axis. Nothing is allocated.
    fields = (*program.state, *program.batch)
    max_length = max((max(field.shape, default=0) for field in fields), default=0)
    batch_size = _SENTINEL_OFFSET + max_length

    def call_function(state_arrays: list[Any], batch: Arrays, scalars: Arrays) -> Outputs:
        state = {
            field.name: array for field, array in zip(program.state, state_arrays, strict=True)
        }
        return Outputs._make(map(dict, program.function(jnp, state, batch, scalars)))

    closed_jaxpr, outputs = jax.make_jaxpr(call_function, return_shape=True)(
        [_create_abstract_array(field.shape, field.dtype) for field in program.state],
        {
            field.name: _create_abstract_array((batch_size, *field.shape), field.dtype)
            for field in program.batch
        },
        {field.name: _create_abstract_array(field.shape, field.dtype) for field in program.scalars},
    )
    jaxpr = closed_jaxpr.jaxpr

    def has_batch_axis(variable: Any) -> bool:
        return batch_size in variable.aval.shape

    used_variable_ids = set(map(id, jaxpr.outvars))
    reduces_batch = False
    for equation in jaxpr.eqns:
        used_variable_ids.update(map(id, equation.invars))
        if any(map(has_batch_axis, equation.invars)):
            reduces_batch |= not all(map(has_batch_axis, equation.outvars))
    read_only_names = tuple(
        field.name
        for field, variable in zip(program.state, jaxpr.invars, strict=False)
        if id(variable) in used_variable_ids and field.name not in outputs.state
    )
    return ProgramInfo(
        written_names=tuple(outputs.state),
        read_only_names=read_only_names,
        abstract_totals=outputs.totals,
        returns_rows=bool(outputs.rows),
        has_scatter=any(equation.primitive.name == "scatter-add" for equation in jaxpr.eqns),
        reduces_batch=reduces_batch,
    )


def _create_abstract_array(shape: Shape, dtype: str) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[no-untyped-call]
