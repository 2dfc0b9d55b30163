"""User-defined functions and classes. A JSON description refers to them by name."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

type Json = Any

_CLASS_ROLES = ("layer", "optimizer")  # a file refers to the class of these, not to an instance


class _Identity(NamedTuple):
    role: str  # "activation", "loss", "layer", "optimizer" or "init function"
    name: str


class InstanceSpec(NamedTuple):
    """The class of a saved layer or optimizer, and the result of its `get_config`."""

    cls: Any
    config: dict[str, Any]


class CustomObjects:
    """The activations, loss, classes and init function that a description refers to."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self.items: list[Any] = []
        for item in items:
            if not (hasattr(item, "custom_object_kind") or callable(item)):
                raise TypeError(
                    "custom must list hd.Activation and hd.Loss objects, and subclasses of "
                    f"hd.Layer and hd.Optimizer, not {item!r}."
                )
            if getattr(item, "custom_object_kind", None) in _CLASS_ROLES and not isinstance(
                item, type
            ):
                item = type(item)
            if item not in self.items:
                self.items.append(item)
        self._required_counts: dict[_Identity, int] = {}  # how many of each the file uses

    def write_reference(self, item: Any) -> Json:
        """Add `item`, and return its reference. "index" distinguishes items of the same name."""
        if item not in self.items:
            self.items.append(item)
        identity = _get_identity(item)
        index = self._find_items(identity).index(item)
        return {"kind": "custom", "name": identity.name, "index": index}

    def read_reference(self, role: str, reference: Json) -> Any:
        """Return the item that `write_reference` described."""
        identity, index = _Identity(role, reference["name"]), reference["index"]
        candidates = self._find_items(identity)
        if index not in range(len(candidates)):
            if index:
                requirement = f"at least {index + 1} different ones, in order of use, each"
            else:
                requirement = "one"
            raise ValueError(
                f"This network uses a user-defined {role}: {requirement} called {identity.name!r}. "
                "A file contains no code, so pass it again: hd.load(path, custom=[...])."
            )
        self._required_counts[identity] = max(self._required_counts.get(identity, 0), index + 1)
        return candidates[index]

    def write_instance(self, instance: object, config: Mapping[str, Any]) -> Json:
        """Describe a user-defined layer or optimizer by its class and its `config`."""
        try:
            config = json.loads(json.dumps(config, allow_nan=False, default=_convert_scalar))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{type(instance).__name__} cannot be saved: {error}. Its get_config must return "
                "finite numbers, strings, None, and tuples of those."
            ) from error
        return {"kind": "custom", "class": self.write_reference(type(instance)), "config": config}

    def read_instance(self, role: str, entry: Json) -> InstanceSpec:
        """Return the class and the config that `write_instance` described."""
        config = {key: _convert_lists(value) for key, value in entry["config"].items()}
        return InstanceSpec(self.read_reference(role, entry["class"]), config)

    @property
    def has_classes(self) -> bool:
        return any(_get_identity(item).role in _CLASS_ROLES for item in self.items)

    def check_unambiguous(self) -> None:
        """Raise ValueError if more items share a name than the references read so far need."""
        for identity, required_count in self._required_counts.items():
            provided_count = len(self._find_items(identity))
            if provided_count > required_count:
                raise ValueError(
                    f"custom contains {provided_count} different {identity.role} objects called "
                    f"{identity.name!r}, but the network uses {required_count}. "
                    "Pass only those that it was built with."
                )

    def _find_items(self, identity: _Identity) -> list[Any]:
        return [item for item in self.items if _get_identity(item) == identity]


def _get_identity(item: Any) -> _Identity:
    role = getattr(item, "custom_object_kind", "init function")
    if role in ("activation", "loss") and not isinstance(item, type):
        return _Identity(role, str(item.name))
    return _Identity(role, getattr(item, "__name__", type(item).__name__))


def _convert_scalar(value: object) -> object:
    if not isinstance(value, np.generic):
        raise TypeError(f"it contains a {type(value).__name__}")
    return value.item()


def _convert_lists(value: Json) -> Any:
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value
