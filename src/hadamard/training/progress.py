"""The progress bar."""

__lazy_modules__ = ["tqdm.auto"]

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tqdm.auto


@contextmanager
def open_progress_bar(
    show_progress: bool | None, total: int | None, unit: str = " rows"
) -> Iterator[Any]:
    """Yield a progress bar over `total` units, or None if it is disabled.

    `show_progress=None` enables it in a notebook, or if `sys.stderr` is a terminal.
    """
    if show_progress is None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        show_progress = is_terminal or "ipykernel" in sys.modules
    if not show_progress:
        yield None
        return
    with tqdm.auto.tqdm(total=total, unit=unit, unit_scale=True) as progress_bar:
        yield progress_bar
