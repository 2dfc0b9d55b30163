"""Trains many independently shuffled networks: with `fit_many`, sequentially, and with `vmap`."""

from functools import partial
from typing import Any

import numpy as np

import hadamard as hd
from bench.implementations import with_hadamard
from bench.timing import Call, find_fastest
from bench.workloads import Workload, generate_parameters


def _create_networks(
    workload: Workload, backend: str, network_count: int, threads: int | None = None
) -> list[hd.Network]:
    # create_network raises UnavailableError if the backend cannot run.
    backend_name = with_hadamard.create_network(workload, backend).backend
    common_options: dict[str, Any] = {
        "activation": workload.activation,
        "loss": workload.loss,
        "threads": threads,
    }
    return [
        hd.Network(workload.widths, backend=backend_name, seed=seed, **common_options)
        for seed in range(network_count)
    ]


def prepare_fit_many(workload: Workload, backend: str, network_count: int, epochs: int) -> Call:
    nets = _create_networks(workload, backend, network_count)
    x, y = with_hadamard.load_data(workload, backend)
    optimizer = with_hadamard.OPTIMIZERS[workload.optimizer]
    call = partial(
        hd.fit_many, nets, x, y, optimizer=optimizer, batch_size=workload.batch_size, progress=False
    )
    call(epochs=2)
    return partial(call, epochs=epochs)


def prepare_sequential_fits(
    workload: Workload, backend: str, network_count: int, epochs: int
) -> Call:
    """Call `fit` on each network in sequence, on one thread."""
    nets = _create_networks(workload, backend, network_count, threads=1)
    x, y = with_hadamard.load_data(workload, backend)

    def call(epochs: int) -> list[hd.History]:
        return [with_hadamard.train_network(net, workload, x, y, epochs=epochs) for net in nets]

    call(1)
    return partial(call, epochs)


def prepare_vmapped_fit(workload: Workload, device: str, network_count: int, epochs: int) -> Call:
    """Use plain JAX and Optax: the epoch's scan under `vmap`, in the fastest of a few variants."""
    import jax

    from bench.implementations.with_jax import Trainer, Variant, configure_jax, load_data

    configure_jax(workload, device)
    arrays, rng = load_data(workload, device), np.random.default_rng(0)
    identity_indices = np.tile(np.arange(workload.row_count, dtype=np.int32), (network_count, 1))

    def create_fit_function(variant: Variant) -> Any:
        trainer = Trainer(workload, arrays, variant)
        run_epoch = jax.jit(
            jax.vmap(trainer._scan_epoch, in_axes=(0, None, 0, 0)), donate_argnums=0
        )
        initial_state = trainer.model.create_state(generate_parameters(workload))
        state = jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * network_count), initial_state)

        def fit(epochs: int) -> Any:
            nonlocal state
            losses = []
            for _ in range(epochs):  # the next permutation is computed while this epoch runs
                row_indices, seeds = None, rng.integers(2**31, size=network_count, dtype=np.int32)
                if variant.shuffle == "host":
                    row_indices = rng.permuted(identity_indices, axis=1).reshape(
                        network_count, workload.steps_per_epoch, workload.batch_size
                    )
                state, loss = run_epoch(state, arrays, row_indices, seeds)
                losses.append(loss)
            return jax.device_get(losses)

        fit(1)
        return fit

    variants = [
        Variant(),
        Variant(inputs_first=False),
        Variant(unroll=min(4, workload.steps_per_epoch)),
    ]
    if device == "gpu":
        variants = [Variant(), *(variant._replace(shuffle="device") for variant in variants)]
    fit_functions = {variant: create_fit_function(variant) for variant in variants}
    best_variant = find_fastest(
        {variant: partial(fit, 1) for variant, fit in fit_functions.items()}, rounds=2
    )
    call = partial(fit_functions[best_variant], epochs)
    call.variant = str(best_variant)
    return call
