"""A complete backend, which traces each program and interprets its graph."""

import numpy as np

from hadamard.backend import Backend, Result
from hadamard.compiler import evaluate, trace


class Tiny(Backend):
    name = "tiny"

    def __init__(self, options):
        self.options = options

    def store(self, values):
        return {name: np.array(value) for name, value in values.items()}

    def fetch(self, state, names):
        return {name: np.array(state[name]) for name in names}

    def place(self, array, dtype):
        return array if array.dtype == dtype else None

    def compile(self, program):
        graph = trace(program)

        def run_loop(state, data, row_indices, scalar_table):
            data = {field.name: array for field, array in zip(program.batch, data, strict=True)}
            scalar_names = [field.name for field in program.scalars]
            batch_ends = np.cumsum(scalar_table[:, 0]).astype(int)
            batch_indices = np.split(np.asarray(row_indices), batch_ends[:-1])
            steps = []
            for indices, scalar_row in zip(batch_indices, scalar_table, strict=True):
                batch = {name: array[indices] for name, array in data.items()}
                scalars = dict(zip(scalar_names, scalar_row, strict=True))
                outputs = evaluate(graph, state, batch, scalars)
                state = state | outputs.state
                steps.append(outputs)
            rows, totals = {}, {}
            for name in outputs.rows:
                rows[name] = np.concat([step.rows[name] for step in steps])
            for name in outputs.totals:
                totals[name] = np.stack([step.totals[name] for step in steps])
            is_finite = all(np.isfinite(state[name]).all() for name in outputs.state)
            return Result(state, rows, totals, is_finite)

        return run_loop
