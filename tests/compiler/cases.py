"""A test program with its inputs, which runs on NumPy, on the interpreter or on a backend."""

from functools import partial

import numpy as np

from hadamard.backend import Result
from hadamard.compiler import evaluate, make_plan, trace
from hadamard.program import Field, Program

TOLERANCES = {"float32": 2e-5, "float64": 1e-12}


def generate_normal(*shape):
    """Return standard normal values, seeded by `shape`."""
    return np.random.default_rng(shape).standard_normal(shape)


def _convert_arrays(arrays, float_dtype):
    """Return C-contiguous copies of `arrays`, in `float_dtype` unless they are uint32."""
    converted = {}
    for name, values in arrays.items():
        dtype = "uint32" if np.asarray(values).dtype == "uint32" else float_dtype
        converted[name] = np.array(values, dtype, order="C")
    return converted


def _create_fields(arrays, first_axis):
    return tuple(
        Field(name, array.shape[first_axis:], array.dtype.name) for name, array in arrays.items()
    )


class ProgramCase:
    """A function and its inputs. `row_indices` is split into batches of `batch_sizes` rows."""

    def __init__(
        self,
        function,
        *,
        batch,
        state=None,
        scalars=None,
        batch_sizes=None,
        dtype="float64",
        row_indices=None,
    ):
        self.state = _convert_arrays(state or {}, dtype)
        self.batch = _convert_arrays(batch, dtype)
        row_count = len(next(iter(self.batch.values())))
        self.row_indices = range(row_count) if row_indices is None else row_indices
        self.batch_sizes = batch_sizes or [len(self.row_indices)]
        self.scalars = _convert_arrays({"rows": self.batch_sizes, **(scalars or {})}, dtype)
        self.program = Program(
            function,
            dtype,
            state=_create_fields(self.state, first_axis=0),
            batch=_create_fields(self.batch, first_axis=1),
            scalars=_create_fields(self.scalars, first_axis=1),
            capacity=max(self.batch_sizes),
        )

    @property
    def stage_count(self):
        return len(make_plan(trace(self.program)).stages)

    def run_on_numpy(self):
        return self._run_batches(partial(self.program.function, np))

    def run_interpreted(self):
        return self._run_batches(partial(evaluate, trace(self.program)))

    def run_compiled(self, network_factory):
        backend = network_factory([1, 1], dtype=self.program.dtype)._engine.backend
        data = [backend.place(array, array.dtype.name) for array in self.batch.values()]
        scalar_table = np.stack(list(self.scalars.values()), axis=1).astype(np.float64)
        initial_state = backend.store(self.state)
        result = backend.compile(self.program)(initial_state, data, self.row_indices, scalar_table)
        for name, array in backend.fetch(initial_state, self.state).items():
            np.testing.assert_array_equal(array, self.state[name], "the initial state was modified")
        rows = {name: backend.to_numpy(array) for name, array in result.rows.items()}
        return result._replace(state=backend.fetch(result.state, self.state), rows=rows)

    def check_backend(self, network_factory):
        """Check the interpreter against NumPy, and the backend against the interpreter."""
        expected = self.run_interpreted()
        self.assert_results_close(expected, self.run_on_numpy())
        actual = self.run_compiled(network_factory)
        self.assert_results_close(actual, expected)
        return actual

    def assert_results_close(self, actual, expected):
        tolerance = TOLERANCES[self.program.dtype]
        for role in ("state", "rows", "totals"):
            actual_arrays, expected_arrays = getattr(actual, role), getattr(expected, role)
            assert set(actual_arrays) == set(expected_arrays)
            for name, array in expected_arrays.items():
                assert actual_arrays[name].shape == array.shape, name
                np.testing.assert_allclose(
                    actual_arrays[name], array, tolerance, tolerance, err_msg=name
                )
        assert actual.finite == expected.finite

    def _run_batches(self, function):
        state = dict(self.state)
        start = 0
        step_outputs = []
        for step, batch_size in enumerate(self.batch_sizes):
            indices = np.asarray(self.row_indices[start : start + batch_size])
            start += batch_size
            batch = {name: array[indices] for name, array in self.batch.items()}
            scalars = {name: column[step] for name, column in self.scalars.items()}
            with np.errstate(all="ignore"):
                outputs = function(dict(state), batch, scalars)
            state.update(outputs.state)
            step_outputs.append(outputs)
        rows, totals = {}, {}
        for name in outputs.rows:
            rows[name] = np.concat([step.rows[name] for step in step_outputs])
        for name in outputs.totals:
            totals[name] = np.stack([step.totals[name] for step in step_outputs])
        is_finite = all(np.isfinite(state[name]).all() for name in outputs.state)
        return Result(state, rows, totals, is_finite)
