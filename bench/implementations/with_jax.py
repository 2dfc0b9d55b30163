"""The main baseline: JAX with Optax. Each epoch is one jitted scan over device arrays."""

import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from bench.implementations.jax_model import Model, State
from bench.timing import Call, UnavailableError, find_fastest
from bench.workloads import Workload, generate_data, generate_parameters, split_batches

# For each search mode, the values to try for each field of `Variant`, one field at a time.
SEARCH_SPACES: dict[str, dict[str, list[Any]]] = {
    "none": {},
    "short": {"shuffle": ["device"], "inputs_first": [False], "unroll": [2]},
    "full": {
        "shuffle": ["device"],
        "inputs_first": [False],
        "generator": ["rbg"],
        "gather": ["epoch"],
        "unroll": [2, 4, 8],
    },
}


class Variant(NamedTuple):
    """Options that affect JAX's speed but not its results, except for the dropout masks."""

    gather: str = "step"  # gather the rows in each "step", or once at the start of the "epoch"
    inputs_first: bool = True
    unroll: int = 1
    generator: str = "threefry2x32"
    shuffle: str = "host"  # or "device", which is tried only on a GPU

    def __str__(self) -> str:
        layout = "in×out" if self.inputs_first else "out×in"
        generator = "" if self.generator == Variant().generator else f", {self.generator}"
        shuffle = ", shuffled on the device" if self.shuffle == "device" else ""
        return (
            f"unroll {self.unroll}, gather by {self.gather}, weights {layout}{generator}{shuffle}"
        )


_fastest_variants: dict[tuple[Workload, str], Variant] = {}


def configure_jax(workload: Workload, device: str) -> None:
    """Set JAX's precision for this process. By default a GPU would multiply in TF32."""
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    is_full_precision = device == "gpu" and workload.precision == "full"
    jax.config.update("jax_default_matmul_precision", "highest" if is_full_precision else None)
    jax.clear_caches()


def load_data(workload: Workload, device: str) -> tuple[jax.Array, ...]:
    if jax.default_backend() != device:
        raise UnavailableError(f"JAX has no {device} device")
    return jax.block_until_ready(jax.device_put(generate_data(workload)))


class Trainer:
    def __init__(self, workload: Workload, arrays: Sequence[jax.Array], variant: Variant) -> None:
        """`arrays` contains x, y, and optionally the sample weights."""
        self.workload, self.arrays, self.variant = workload, arrays, variant
        self.model = Model(workload, inputs_first=variant.inputs_first)
        self.state = self.model.create_state(generate_parameters(workload))
        self.rng = np.random.default_rng(0)
        self._compiled_epoch = jax.jit(self._scan_epoch, donate_argnums=0)

    def fit(self, epochs: int) -> list[float]:
        # On a CPU, NumPy shuffles much faster than `jax.random`, and overlaps the previous epoch.
        is_on_host = self.variant.shuffle == "host"
        permutations = (
            self.rng.permutation(self.workload.row_count) if is_on_host else None
            for _ in range(epochs)
        )
        losses = [self.run_epoch(row_indices) for row_indices in permutations]
        jax.block_until_ready(self.state)
        return [float(loss) for loss in losses]

    def run_epoch(self, row_indices: np.ndarray | None) -> jax.Array:
        """Train for one epoch. With `row_indices=None`, the compiled function shuffles the rows."""
        if row_indices is not None:
            row_indices = row_indices.astype(np.int32).reshape(
                self.workload.steps_per_epoch, self.workload.batch_size
            )
        seed = self.rng.integers(2**31, dtype=np.int32)
        self.state, loss = self._compiled_epoch(self.state, self.arrays, row_indices, seed)
        return loss

    def get_parameters(self) -> dict[str, np.ndarray]:
        return self.model.convert_layout(self.state.parameters | self.state.statistics)

    def _scan_epoch(
        self,
        state: State,
        arrays: Sequence[jax.Array],
        row_indices: jax.Array | None,
        seed: jax.Array,
    ) -> tuple[State, jax.Array]:
        variant, keys = self.variant, None
        is_pregathered = variant.gather == "epoch"
        if row_indices is None:
            row_indices = jax.random.permutation(jax.random.key(seed), self.workload.row_count)
            row_indices = row_indices.reshape(
                self.workload.steps_per_epoch, self.workload.batch_size
            )
        if self.workload.dropout:
            keys = jax.random.split(jax.random.key(seed, impl=variant.generator), len(row_indices))

        def gather_rows(indices: jax.Array) -> list[jax.Array]:
            return [
                array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
                for array in arrays
            ]

        def step(state: State, scan_inputs: Any) -> tuple[State, jax.Array]:
            batch, key = scan_inputs
            batch_arrays = batch if is_pregathered else gather_rows(batch)
            return self.model.step(state, *batch_arrays, key=key)

        scan_inputs = gather_rows(row_indices) if is_pregathered else row_indices, keys
        state, losses = jax.lax.scan(step, state, scan_inputs, unroll=variant.unroll)
        return state, losses.mean()


def create_tuned_trainer(
    workload: Workload, arrays: Sequence[jax.Array], search_mode: str
) -> Trainer:
    """Return the fastest trainer, compiled and in its initial state. The search is cached."""
    fastest = Trainer(workload, arrays, _fastest_variants.get((workload, search_mode), Variant()))
    if (workload, search_mode) not in _fastest_variants:
        for field_name, values in SEARCH_SPACES[search_mode].items():
            is_relevant = {"generator": workload.dropout, "shuffle": jax.default_backend() == "gpu"}
            if is_relevant.get(field_name, True):
                variants = [fastest.variant._replace(**{field_name: value}) for value in values]
                trainers = [
                    fastest,
                    *(Trainer(workload, arrays, variant) for variant in variants),
                ]
                calls = {trainer: partial(trainer.fit, 1) for trainer in trainers}
                with ThreadPoolExecutor() as pool:  # compiles the variants concurrently
                    list(pool.map(operator.call, calls.values()))
                fastest = find_fastest(calls, rounds=2)
        _fastest_variants[workload, search_mode] = fastest.variant
    fastest.fit(1)
    fastest.state = fastest.model.create_state(generate_parameters(workload))
    return fastest


def prepare_fit(workload: Workload, device: str, epochs: int, search_mode: str) -> Call:
    configure_jax(workload, device)
    trainer = create_tuned_trainer(workload, load_data(workload, device), search_mode)
    call = partial(trainer.fit, epochs)
    call.variant = str(trainer.variant)
    return call


def prepare_predict(workload: Workload, device: str) -> Call:
    """Both the input and the output are NumPy arrays."""
    configure_jax(workload, device)
    model, (x, _) = Model(workload), generate_data(workload)
    parameters = model.create_state(generate_parameters(workload)).parameters
    compiled = jax.jit(model.predict)
    compiled(parameters, x).block_until_ready()
    return lambda: np.asarray(compiled(parameters, x))


def prepare_predict_on_device(workload: Workload, device: str) -> Call:
    configure_jax(workload, device)
    model, (x, _) = Model(workload), load_data(workload, device)
    parameters = model.create_state(generate_parameters(workload)).parameters
    compiled = jax.jit(model.predict)
    compiled(parameters, x).block_until_ready()
    return lambda: compiled(parameters, x).block_until_ready()


def prepare_step(workload: Workload, device: str) -> Call:
    """Run one epoch in a Python loop, and synchronize only after the last step."""
    configure_jax(workload, device)
    model, numpy_batches = Model(workload), split_batches(workload)
    state = model.create_state(generate_parameters(workload))
    compiled = jax.jit(model.step, donate_argnums=0)

    def run_steps() -> list[jax.Array]:
        nonlocal state
        losses = []
        for x, y in numpy_batches:
            state, loss = compiled(state, x, y)
            losses.append(loss)
        jax.block_until_ready(state)
        return losses

    run_steps()
    return run_steps
