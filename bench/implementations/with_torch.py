"""PyTorch, eager or compiled, whichever is faster. On a GPU both are replayed as CUDA graphs."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from bench.timing import Call, UnavailableError, find_fastest
from bench.workloads import LEARNING_RATE, Workload, generate_data, generate_parameters

type Tensors = dict[str, torch.Tensor]
type Step = Callable[[torch.Tensor], None]  # trains on the rows with these indices

_LOSSES = {
    "quadratic": lambda z, y: functional.mse_loss(z, y, reduction="sum") * (0.5 / len(z)),
    "cross_entropy": functional.cross_entropy,
}


class Trainer:
    def __init__(self, workload: Workload, device: str, variant: str) -> None:
        self.workload, self.variant = workload, variant
        self.device = torch.device("cuda" if device == "gpu" else "cpu")
        self.x, self.y = (
            torch.from_numpy(array).to(self.device) for array in generate_data(workload)
        )
        if workload.loss == "cross_entropy":
            self.y = self.y.long()
        self.parameters = {
            name: torch.from_numpy(value).to(self.device)
            for name, value in generate_parameters(workload).items()
        }
        self.total_loss = self.x.new_zeros(())
        self.step = (
            self._create_compiled_step() if variant == "compiled" else self._create_eager_step()
        )
        if device == "gpu":
            self.step = _capture_cuda_graph(
                self.step, torch.arange(workload.batch_size, device=self.device)
            )

    def fit(self, epochs: int) -> list[float]:
        permutations = (
            torch.randperm(self.workload.row_count, device=self.device) for _ in range(epochs)
        )
        # Synchronizes with the device.
        return torch.stack([self.run_epoch(permutation) for permutation in permutations]).tolist()

    def run_epoch(self, permutation: torch.Tensor | np.ndarray) -> torch.Tensor:
        self.total_loss.zero_()
        permutation = torch.as_tensor(permutation, device=self.device)
        for row_indices in permutation.split(self.workload.batch_size):
            self.step(row_indices)
        return self.total_loss / self.workload.steps_per_epoch

    def get_parameters(self) -> dict[str, np.ndarray]:
        return {name: value.detach().cpu().numpy() for name, value in self.parameters.items()}

    def _compute_loss(self, parameters: Tensors, row_indices: torch.Tensor) -> torch.Tensor:
        a, last_layer = self.x.index_select(0, row_indices), len(self.workload.widths) - 1
        uses_bfloat16 = self.workload.precision == "bfloat16"
        with torch.autocast(self.device.type, torch.bfloat16) if uses_bfloat16 else nullcontext():
            for layer_number in range(1, last_layer + 1):
                a = functional.linear(
                    a,
                    parameters[f"dense{layer_number}.weight"],
                    parameters[f"dense{layer_number}.bias"],
                )
                a = getattr(torch, self.workload.activation)(a) if layer_number < last_layer else a
        return _LOSSES[self.workload.loss](a.to(self.x.dtype), self.y.index_select(0, row_indices))

    def _create_eager_step(self) -> Step:
        """Return a standard eager training step, with a fused optimizer."""
        optimizer_class = {
            "sgd": torch.optim.SGD,
            "adam": partial(torch.optim.Adam, capturable=self.device.type == "cuda"),
        }[self.workload.optimizer]
        trainable_parameters = [value.requires_grad_() for value in self.parameters.values()]
        optimizer = optimizer_class(trainable_parameters, lr=LEARNING_RATE, fused=True)

        def step(row_indices: torch.Tensor) -> None:
            optimizer.zero_grad()
            loss = self._compute_loss(self.parameters, row_indices)
            loss.backward()
            optimizer.step()
            self.total_loss.add_(loss.detach())

        return step

    def _create_compiled_step(self) -> Step:
        """Compile the entire step as one graph. `torch.optim` would cause a graph break."""
        step_count = self.x.new_zeros(())
        means, squares = (
            {name: torch.zeros_like(value) for name, value in self.parameters.items()}
            for _ in range(2)
        )

        def compute_adam_update(name: str, gradient: torch.Tensor) -> torch.Tensor:
            mean = means[name].lerp_(gradient, 0.1) / (1 - 0.9**step_count)
            square = squares[name].lerp_(gradient * gradient, 0.001) / (1 - 0.999**step_count)
            return mean / (square.sqrt() + 1e-8)

        update_rules = {"sgd": lambda name, gradient: gradient, "adam": compute_adam_update}
        compute_update = update_rules[self.workload.optimizer]

        @torch.compile(fullgraph=True, dynamic=False)
        def step(row_indices: torch.Tensor) -> None:
            gradients, loss = torch.func.grad_and_value(self._compute_loss)(
                self.parameters, row_indices
            )
            step_count.add_(1)
            for name, gradient in gradients.items():
                self.parameters[name].sub_(compute_update(name, gradient), alpha=LEARNING_RATE)
            self.total_loss.add_(loss)

        return step


def _capture_cuda_graph(step: Step, static_indices: torch.Tensor) -> Step:
    """Capture `step` as a CUDA graph. Capture requires warm-up steps on a side stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(static_indices)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step(static_indices)

    def replay(row_indices: torch.Tensor) -> None:
        static_indices.copy_(row_indices)
        graph.replay()

    return replay


def prepare_fit(workload: Workload, device: str, epochs: int, search_mode: str) -> Call:
    if device == "gpu" and not torch.cuda.is_available():
        raise UnavailableError("PyTorch has no GPU")
    torch.compiler.reset()
    torch.set_flush_denormal(True)  # as XLA does; Adam's averages of dead units become denormal
    variants = ["eager", "compiled"] if search_mode == "full" else ["eager"]
    trainers = [Trainer(workload, device, variant) for variant in variants]
    trial_row_count = workload.batch_size * max(1, workload.steps_per_epoch // 4)
    trial_indices = torch.randperm(workload.row_count)[:trial_row_count]

    def run_trial(trainer: Trainer) -> float:
        return trainer.run_epoch(trial_indices).item()

    best_trainer = find_fastest({trainer: partial(run_trial, trainer) for trainer in trainers})
    call = partial(best_trainer.fit, epochs)
    call.variant = best_trainer.variant + (", CUDA graph" if device == "gpu" else "")
    return call
