"""The interface through which `fit(monitor=True)` observes a training run."""

from collections.abc import Callable
from typing import Protocol

from hadamard.backend import RowIndices
from hadamard.equations.training_step import Observer
from hadamard.inputs.loader import DataLoader
from hadamard.program import Array, Arrays
from hadamard.results.history import History
from hadamard.runtime.engine import Engine
from hadamard.training.config import FitConfig


class TrainingMonitor(Protocol):
    @property
    def observer(self) -> Observer:
        """The function that adds the monitor's totals to the compiled training step."""

    def record_chunk(self, totals: Arrays, row_counts: Array) -> None:
        """Receive each step's totals and batch size for a chunk, even one that diverged."""

    def record_epoch(self) -> None:
        """Handle the end of an epoch, after its losses are added to the history."""

    def record_divergence(self) -> None:
        """Handle a non-finite chunk, before `DivergenceError` is raised."""

    def record_report(self) -> None:
        """Record a report of the current state. Called before and after training."""


type MonitorFactory = Callable[
    [Engine, DataLoader, RowIndices, History, FitConfig], TrainingMonitor
]
