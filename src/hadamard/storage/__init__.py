"""Saving, loading and pickling. docs/saving.md defines the format."""

from hadamard.storage.files import load, save
from hadamard.storage.fit_checkpoint import open_checkpoint, open_checkpoints
from hadamard.storage.migration import register_legacy_import_paths
from hadamard.storage.pickling import get_pickle_state, restore_engine

__all__ = [
    "get_pickle_state",
    "load",
    "open_checkpoint",
    "open_checkpoints",
    "restore_engine",
    "save",
]

register_legacy_import_paths()
