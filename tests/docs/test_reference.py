"""The docstrings describe every public name and argument, and the reference matches them."""

import inspect

import pytest

import hadamard as hd
from hadamard.compiler.elementwise import _COMPOSITE_FUNCTIONS
from hadamard.compiler.namespace import TracingNamespace
from hadamard.compiler.operations import OPERATIONS
from hadamard.equations.activations import ACTIVATIONS
from hadamard.equations.initializers import INITIALIZERS
from hadamard.equations.losses import LOSSES
from tests.docs.pages import extract_code_spans, read_page, read_prose

pytest.importorskip("docstring_parser")
from docs.generate_reference import SECTIONS, format_reference, list_members, parse_docstring

OBJECTS = {name: item for section in SECTIONS.values() for name, item in section.items()}
METHODS = {
    f"{name}.{member_name}": member
    for name, item in OBJECTS.items()
    for member_name, member in list_members(item).items()
    if inspect.isfunction(member)
}


def test_reference_is_up_to_date():
    assert read_page("docs/reference.md") == format_reference(), "Run `make reference`."


def test_reference_lists_every_public_name():
    estimators = pytest.importorskip("hadamard.sklearn")
    public_names = {*hd.__all__, *estimators.__all__}
    assert not public_names - {name.rpartition(".")[2] for name in OBJECTS}


@pytest.mark.parametrize("name", OBJECTS | METHODS)
def test_docstring_describes_every_argument(name):
    item = (OBJECTS | METHODS)[name]
    if isinstance(item, type) and issubclass(item, Exception):
        assert item.__doc__
        return
    docstring = parse_docstring(item)
    documented = {
        argument.strip(" *") for entry in docstring.params for argument in entry.arg_name.split(",")
    }
    arguments = {each for each in inspect.signature(item).parameters if not each.startswith("_")}
    is_layer = isinstance(item, type) and issubclass(item, hd.Layer)
    arguments.discard("name" if is_layer else "self")  # the network assigns a layer's name
    assert not arguments - documented


@pytest.mark.parametrize("name", [name for name in OBJECTS | METHODS if "Network" in name])
def test_network_and_estimator_docstrings_have_examples(name):
    assert ">>> " in inspect.getdoc((OBJECTS | METHODS)[name])


def test_network_docstring_lists_every_string_option():
    expected = {f'"{name}"' for name in (*ACTIVATIONS, *LOSSES, *INITIALIZERS)}
    assert not expected - set(extract_code_spans(hd.Network.__doc__))


def test_manual_lists_every_traceable_function():
    table = read_prose("docs/extending.md").partition("functions of `xp` |")[2].partition("\n\n")[0]
    methods = {name for name, _ in inspect.getmembers(TracingNamespace, inspect.isfunction)}
    public = {name for name in methods if not name.startswith("_")} - {
        "gather_sparse_rows",
        "scatter_add_rows",
        "scatter_sparse_rows",
        "subscript",
        "wrap",
    }
    assert set(extract_code_spans(table)) == public | OPERATIONS | set(_COMPOSITE_FUNCTIONS)
