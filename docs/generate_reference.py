"""Writes docs/reference.md from the docstrings. Run it with `make reference`."""

import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import docstring_parser

import hadamard as hd
from hadamard import sklearn
from hadamard.results.report import Finding, LayerStatistics, Report
from hadamard.results.trials import LearningRateSweep, Trial
from hadamard.runtime.inference import LayerValues

_INTRODUCTION = """# API reference

`make reference` generates this page from the docstrings, where `help()` also shows an example of
each call. `hd` is `import hadamard as hd`. [Data](data.md) lists the accepted forms of `x` and `y`.
"""


def _get_exports(names: str) -> dict[str, Any]:
    return {f"hd.{name}": getattr(hd, name) for name in names.split()}


SECTIONS = {
    "Networks": _get_exports("Network load fit_many from_torch from_sklearn check_gradients"),
    "Layers": _get_exports(
        "Dense BatchNorm LayerNorm Dropout Residual Sine FourierFeatures Embedding HashGrid "
        "Layer Forward Backward"
    ),
    "Activations, losses and metrics": _get_exports(
        "LeakyReLU Activation Loss Quantile Constraint Metric"
    ),
    "Optimizers": _get_exports(
        "SGD Adam AdamW RMSProp SOAP LBFGS LevenbergMarquardt Optimizer descend"
    ),
    "Learning rate schedules": _get_exports("Cosine StepDecay WarmUp"),
    "Results": _get_exports("History")
    | {
        cls.__name__: cls
        for cls in (Report, LayerStatistics, Finding, Trial, LearningRateSweep, LayerValues)
    },
    "Errors": _get_exports("BackendError DivergenceError"),
    "scikit-learn estimators": {
        f"hadamard.sklearn.{name}": getattr(sklearn, name) for name in sklearn.__all__
    },
}


def parse_docstring(item: Any) -> docstring_parser.Docstring:
    return docstring_parser.parse(inspect.getdoc(item) or "", docstring_parser.Style.NUMPYDOC)


def list_members(item: Any) -> dict[str, Any]:
    """Return the documented methods and properties of a class.

    Those that implement the interface of another class in the reference are left to that class.
    """
    if not isinstance(item, type) or issubclass(item, tuple):
        return {}
    documented_classes = [each for section in SECTIONS.values() for each in section.values()]
    if any(base in documented_classes for base in item.__mro__[1:]):
        return {}
    members = {}
    for cls in reversed(item.__mro__):
        if cls.__module__.startswith("hadamard"):
            members |= {name: getattr(item, name) for name in vars(cls) if not name.startswith("_")}
    return {name: member for name, member in members.items() if _is_public(item, member)}


def _is_public(cls: type, member: Any) -> bool:
    """All members of `Network` are public. Elsewhere, a NumPy-style section marks a public one."""
    if not (isinstance(member, property) or inspect.isroutine(member)):
        return False
    if getattr(member, "__module__", "").startswith("sklearn"):  # generated for metadata routing
        return False
    return cls is hd.Network or "\n---" in (inspect.getdoc(member) or "")


def format_reference() -> str:
    blocks = [_INTRODUCTION.strip()]
    for title, items in SECTIONS.items():
        blocks.append(f"## {title}")
        for name, item in items.items():
            blocks += _format_object(f"### `{name}`", name, item)
            class_name = name.rpartition(".")[2]
            for member_name, member in list_members(item).items():
                blocks += _format_object(f"#### `{class_name}.{member_name}`", member_name, member)
    return "\n\n".join(blocks) + "\n"


def _format_object(heading: str, name: str, item: Any) -> Iterator[str]:
    docstring = parse_docstring(item)
    yield heading
    is_exception = isinstance(item, type) and issubclass(item, Exception)
    has_only_attributes = docstring.params and not _select_entries(docstring, "param")
    if callable(item) and not (is_exception or has_only_attributes):
        yield f"`{name}{_format_signature(item)}`"
    yield from filter(None, [docstring.short_description, docstring.long_description])
    for kind, title in (("param", "parameter"), ("attribute", "attribute")):
        if entries := _select_entries(docstring, kind):
            yield _format_table(title, entries)
    for result in docstring.many_returns:
        label = f"`{result.return_name}`: " if result.return_name else ""
        yield f"**Returns** {label}{result.type_name}. {_join_lines(result.description)}"
    for error in docstring.raises:
        yield f"**Raises** `{error.type_name}`. {_join_lines(error.description)}"
    for section in docstring.meta:
        if section.args[0] in ("notes", "references") and section.description:
            yield section.description


def _select_entries(docstring: docstring_parser.Docstring, kind: str) -> list[Any]:
    return [entry for entry in docstring.params if entry.args[0] == kind]


def _format_signature(item: Any) -> str:
    parameters = []
    for name, parameter in inspect.signature(item).parameters.items():
        if name != "self" and not name.startswith("_"):
            parameters.append(parameter.replace(annotation=parameter.empty))
    return str(inspect.Signature(parameters)).replace("'", '"')


def _format_table(title: str, entries: Iterable[Any]) -> str:
    lines = [f"| {title} | type | description |", "| --- | --- | --- |"]
    for entry in entries:
        type_name = (entry.type_name or "").partition(", default")[0]
        cells = f"`{entry.arg_name}`", type_name, _join_lines(entry.description)
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def _join_lines(text: str | None) -> str:
    return " ".join((text or "").split())


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(format_reference(), encoding="utf-8")
