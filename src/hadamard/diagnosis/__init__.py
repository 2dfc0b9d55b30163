"""Gradient diagnostics: measure each layer, check thresholds, and recommend changes."""

from hadamard.diagnosis.reporting import diagnose
from hadamard.diagnosis.trials import diagnose_by_trial, find_learning_rate
from hadamard.results.report import Finding, LayerStatistics, Report

__all__ = [
    "Finding",
    "LayerStatistics",
    "Report",
    "diagnose",
    "diagnose_by_trial",
    "find_learning_rate",
]
