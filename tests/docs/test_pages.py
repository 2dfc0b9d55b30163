"""The manual's code runs, and its link targets exist."""

import re
import sys
import textwrap
import types

import pytest

from tests.docs.pages import FENCE, PAGES, ROOT, read_page, read_prose


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in read_page(page)])
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HADAMARD_BACKEND", "numpy")
    monkeypatch.setenv("MPLBACKEND", "agg")
    # Pickle and dataclasses look a definition's module up by name.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text = read_page(page)
    blocks = [block for block in FENCE.finditer(text) if block["language"] == "python"]
    assert len(blocks) == text.count("```python")
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start("code"))  # for true line numbers
        exec(compile(padding + textwrap.dedent(block["code"]), ROOT / page, "exec"), vars(module))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)$", read_prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_links(page):
    """Each relative link's file and anchor."""
    text = re.sub(r"`[^`]+`", "", read_prose(page))
    targets = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'(?:src|href)="([^"]+)"', text)
    for name, _, anchor in (target.partition("#") for target in targets if "://" not in target):
        yield ((ROOT / page).parent / name if name else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in iter_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert not broken


def test_readme_links_to_every_page():
    linked = {path for path, _ in iter_links("README.md")}
    assert not [page for page in PAGES[1:] if (ROOT / page).resolve() not in linked]


def test_quoted_expressions_match_the_source():
    quotes = re.findall(
        r"\| `(.+)` \| `(\w+)` in \[.+\]\((.+)\) \|", read_page("docs/mathematics.md")
    )
    assert quotes
    for code, class_name, path in quotes:
        definitions = read_page(f"docs/{path}").split("\nclass ")
        assert any(re.match(rf"{class_name}\b", text) and code in text for text in definitions), (
            code
        )
