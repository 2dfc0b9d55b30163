"""One matrix multiplication per batch, with the generated kernels and with cuBLAS."""

from typing import NamedTuple

import numpy as np

from bench.timing import Call, UnavailableError
from hadamard.backend import Options, choose_backend
from hadamard.errors import BackendError
from hadamard.program import Field, Outputs, Program
from tests.cuda import variants

BATCH_COUNT = 16


class MatMulShape(NamedTuple):
    """`x @ weight.T` for each batch, or with `is_gradient` the sum `delta.T @ x` over a batch."""

    batch_size: int
    input_width: int
    output_width: int
    is_gradient: bool = False


def _compute_forward(xp, state, batch, scalars):
    return Outputs(rows={"z": batch["x"] @ state["weight"].mT})


def _compute_gradient(xp, state, batch, scalars):
    return Outputs(state={"weight": batch["delta"].mT @ batch["x"]})


def prepare_generated(shape: MatMulShape, precision: str) -> Call:
    """Use the grid schedule, which has the tensor-core kernels."""
    variants.register_backends()
    try:
        backend = choose_backend("cupy_grid", Options(precision=precision))
    except BackendError as error:
        raise UnavailableError(f"the cupy backend cannot run: {error}") from error
    rng, row_count = backend.device.cupy.random.default_rng(0), BATCH_COUNT * shape.batch_size
    fields = (
        Field("x", (shape.input_width,), "float32"),
        Field("delta", (shape.output_width,), "float32"),
    )
    data = [rng.standard_normal((row_count, *field.shape), dtype="float32") for field in fields]
    weight = np.random.default_rng(0).standard_normal(
        (shape.output_width, shape.input_width), "float32"
    )
    program = Program(
        _compute_gradient if shape.is_gradient else _compute_forward,
        "float32",
        (Field("weight", weight.shape, "float32"),),
        fields,
        (Field("rows", (), "float32"),),
        shape.batch_size,
    )
    loop, state = backend.compile(program), backend.store({"weight": weight})
    scalar_table = np.full((BATCH_COUNT, 1), float(shape.batch_size))

    def call():
        return loop(state, data, range(row_count), scalar_table)

    call()
    return call


def prepare_cublas(shape: MatMulShape, precision: str) -> Call:
    """Use `torch.mm`, replayed as a CUDA graph."""
    import torch

    if not torch.cuda.is_available():
        raise UnavailableError("PyTorch has no GPU")
    torch.set_float32_matmul_precision("high" if precision == "fast" else "highest")
    x = torch.randn(BATCH_COUNT, shape.batch_size, shape.input_width, device="cuda")
    delta = torch.randn(BATCH_COUNT, shape.batch_size, shape.output_width, device="cuda")
    weight = torch.randn(shape.input_width, shape.output_width, device="cuda")

    def multiply_batches():
        for inputs, outputs in zip(x, delta, strict=True):
            if shape.is_gradient:
                torch.mm(inputs.T, outputs, out=weight)
            else:
                torch.mm(inputs, weight, out=outputs)

    multiply_batches()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        multiply_batches()

    def call():
        graph.replay()
        torch.cuda.synchronize()

    call.tensors = x, delta, weight  # a CUDA graph does not own the memory that it uses
    return call
