"""Converts an optimizer's hyperparameters and its learning-rate schedule to and from JSON."""

from dataclasses import replace
from typing import Any, NamedTuple

from hadamard.equations.optimizer import Optimizer, Rate
from hadamard.equations.optimizer_registry import BUILT_IN_OPTIMIZERS
from hadamard.equations.schedules import Cosine, StepDecay, WarmUp
from hadamard.storage.custom_objects import CustomObjects, Json
from hadamard.training.compiled_step import raise_missing_schedule


class _ScheduleFormat(NamedTuple):
    cls: Any
    argument_names: tuple[str, ...]  # stored in addition to `lr`


_SCHEDULE_FORMATS = {
    "cosine": _ScheduleFormat(Cosine, ("steps", "final")),
    "step_decay": _ScheduleFormat(StepDecay, ("every", "factor")),
    "warm_up": _ScheduleFormat(WarmUp, ("steps",)),
}


def write_optimizer(optimizer: Optimizer, custom: CustomObjects) -> Json:
    lr, config = _write_lr(optimizer.lr), optimizer.get_config()
    for kind, cls in BUILT_IN_OPTIMIZERS.items():
        if type(optimizer) is cls:
            return {"kind": kind, "lr": lr, **config}
    return {**custom.write_instance(optimizer, config), "lr": lr}


def read_optimizer(entry: Json, custom: CustomObjects) -> Optimizer:
    if entry["kind"] == "custom":
        cls, config = custom.read_instance(Optimizer.custom_object_kind, entry)
    else:
        cls = BUILT_IN_OPTIMIZERS[entry["kind"]]
        config = {name: entry[name] for name in cls().get_config()}
    return cls.from_config(_read_lr(entry["lr"]), config)


def _write_lr(lr: Any) -> Json:
    """Return a number, a built-in schedule's entry, or None for a user-defined schedule."""
    if not callable(lr):
        return lr
    for kind, (cls, argument_names) in _SCHEDULE_FORMATS.items():
        if type(lr) is cls:
            entry = {"kind": kind, "lr": _write_lr(lr.lr)}
            entry |= {name: getattr(lr, name) for name in argument_names}
            if getattr(lr, "is_resolved", False):
                entry["spans_fit"] = True
            return None if entry["lr"] is None else entry
    return None


def _read_lr(entry: Json) -> Rate:
    if entry is None:
        return raise_missing_schedule
    if not isinstance(entry, dict):
        return entry
    cls, argument_names = _SCHEDULE_FORMATS[entry["kind"]]
    schedule = cls(_read_lr(entry["lr"]), **{name: entry[name] for name in argument_names})
    if entry.get("spans_fit"):
        return replace(schedule, steps=None).resolve_length(schedule.steps)
    return schedule
