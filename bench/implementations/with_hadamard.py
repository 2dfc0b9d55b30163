"""The workloads through hadamard's public API, with default settings."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import hadamard as hd
from bench.timing import Call, UnavailableError
from bench.workloads import (
    BACKENDS,
    LEARNING_RATE,
    MOMENTUM,
    Workload,
    generate_data,
    generate_parameters,
    split_batches,
)

OPTIMIZERS = {
    "sgd": hd.SGD(LEARNING_RATE),
    "momentum": hd.SGD(LEARNING_RATE, momentum=MOMENTUM),
    "adam": hd.Adam(LEARNING_RATE),
    "adamw": hd.AdamW(LEARNING_RATE),
    "rmsprop": hd.RMSProp(LEARNING_RATE),
}
CUSTOM_TANH = hd.Activation("custom_tanh", lambda xp, z: xp.tanh(z), lambda xp, z, a: 1 - a**2)


@contextmanager
def skip_if_unavailable(backend: str) -> Iterator[None]:
    try:
        yield
    except hd.BackendError as error:
        raise UnavailableError(f"the {backend} backend cannot run: {error}") from error


def create_network(workload: Workload, backend: str, **arguments: Any) -> hd.Network:
    with skip_if_unavailable(backend):
        net = hd.Network(
            workload.widths,
            activation=CUSTOM_TANH
            if workload.activation == CUSTOM_TANH.name
            else workload.activation,
            loss=workload.loss,
            batch_norm=workload.batch_norm,
            residual=workload.residual,
            dropout=workload.dropout,
            backend=BACKENDS[backend][0],
            dtype=workload.dtype,
            precision=workload.precision,
            seed=0,
            **arguments,
        )
    net.set_parameters(generate_parameters(workload))
    return net


def load_data(workload: Workload, backend: str) -> tuple[Any, Any]:
    """Return the data as NumPy arrays, or as device arrays for a GPU backend."""
    if backend == "cupy":
        import cupy

        return tuple(map(cupy.asarray, generate_data(workload)))
    if backend == "jax_gpu":
        from bench.implementations import with_jax

        return with_jax.load_data(workload, "gpu")
    return generate_data(workload)


def train_network(
    net: hd.Network, workload: Workload, x: Any, y: Any, **arguments: Any
) -> hd.History:
    """Call `net.fit`, which synchronizes with the device to return the last losses."""
    return net.fit(
        x,
        y,
        batch_size=workload.batch_size,
        optimizer=OPTIMIZERS[workload.optimizer],
        clip_norm=workload.clip_norm,
        progress=False,
        **arguments,
    )


def prepare_fit(
    workload: Workload, backend: str, epochs: int, arguments: Mapping[str, Any] | None = None
) -> Call:
    net, arguments = create_network(workload, backend), arguments or {}
    x, y = load_data(workload, backend)
    train_network(net, workload, x, y, epochs=1, **arguments)
    return lambda: train_network(net, workload, x, y, epochs=epochs, **arguments)


def prepare_predict(workload: Workload, backend: str) -> Call:
    net, (x, _) = create_network(workload, backend), generate_data(workload)
    net.predict(x)
    return lambda: net.predict(x)


def prepare_predict_on_device(workload: Workload, backend: str) -> Call:
    """Both the input and the output are on the backend's device."""
    net, (x, _) = create_network(workload, backend), load_data(workload, backend)
    net.predict(x)
    return lambda: net.predict(x)


def prepare_step(workload: Workload, backend: str) -> Call:
    """Run one epoch in a Python loop, with one NumPy batch per call of `step`."""
    net = create_network(workload, backend)
    optimizer = OPTIMIZERS[workload.optimizer]
    numpy_batches = split_batches(workload)

    def run_steps() -> list[float]:
        return [net.step(x, y, optimizer=optimizer) for x, y in numpy_batches]

    run_steps()
    return run_steps
