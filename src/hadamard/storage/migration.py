"""Resolves the import paths in pickles that were written by commit dfd6b2f.

`pickle` stores a class or a function as its import path, so each one that has since been moved or
renamed needs an alias. `hadamard.sklearn.migration` does the same for the estimators.
"""

import sys
from types import ModuleType

from hadamard.equations.activations import get_activation
from hadamard.equations.losses import get_loss
from hadamard.results.history import History
from hadamard.results.report import Finding, LayerStatistics, Report
from hadamard.runtime.inference import LayerValues
from hadamard.storage.pickling import _load_optional_pickle, _OptionalPickle
from hadamard.training.compiled_step import raise_missing_schedule

_LEGACY_IMPORT_PATHS = {
    # In a pickled network.
    "hadamard.storage.pickling._Dispensable": _OptionalPickle,
    "hadamard.storage.pickling._recovered": _load_optional_pickle,
    "hadamard.training.rates.not_stored": raise_missing_schedule,
    # In pickled layers and losses.
    "hadamard.equations.activations.built_in_activation": get_activation,
    "hadamard.equations.losses.built_in_loss": get_loss,
    # In pickled results.
    "hadamard.training.history.History": History,
    "hadamard.diagnosis.report.Finding": Finding,
    "hadamard.diagnosis.report.LayerFigures": LayerStatistics,
    "hadamard.diagnosis.report.Report": Report,
    "hadamard.inspection.LayerSignals": LayerValues,
}


def register_legacy_import_paths() -> None:
    """Make the old import paths resolve, creating the modules that no longer exist.

    `import hadamard` calls this, so it runs before `pickle` looks up any of the paths.
    """
    for import_path, target in _LEGACY_IMPORT_PATHS.items():
        module_name, _, attribute_name = import_path.rpartition(".")
        module = sys.modules.setdefault(module_name, ModuleType(module_name))
        setattr(module, attribute_name, target)
