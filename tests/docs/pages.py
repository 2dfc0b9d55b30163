"""The manual's pages, and the parts of them that are checked."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")),
]

FENCE = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.M | re.S)


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def read_prose(page):
    return FENCE.sub("", read_page(page))


def extract_code_spans(text):
    """Everything between backticks."""
    return re.findall(r"`([^`]+)`", text)
