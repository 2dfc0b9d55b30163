"""Index arithmetic: rounding, subscripts, blocks of rows, and aligned offsets."""

from collections.abc import Iterator
from typing import Any

_BLOCK_ELEMENTS = 1 << 17  # a block of this size fits in cache


def ceil_div(length: int, size: int) -> int:
    """Return `length / size`, rounded up."""
    return -(-length // size)


def round_up(length: int, size: int) -> int:
    """Return the smallest multiple of `size` that is at least `length`."""
    return length + -length % size


def iter_blocks(row_count: int, width: int = 1) -> Iterator[slice]:
    """Yield slices that cover `row_count` rows of `width` elements, in blocks that fit in cache."""
    block_rows = max(1, _BLOCK_ELEMENTS // width)
    for start in range(0, row_count, block_rows):
        yield slice(start, min(start + block_rows, row_count))


def expand_ellipsis(index: Any, ndim: int) -> list[Any]:
    """Return the items of `index`, with full slices for its explicit or implicit ellipsis."""
    items = list(index) if isinstance(index, tuple) else [index]
    # `list.index` would compare with `==`, which arrays overload.
    is_ellipsis = [item is ... for item in items]
    position = is_ellipsis.index(True) if any(is_ellipsis) else len(items)
    prefix, suffix = items[:position], items[position + 1 :]
    indexed_axis_count = sum(item is not None for item in prefix + suffix)
    return prefix + [slice(None)] * (ndim - indexed_axis_count) + suffix


class Arena:
    """Assigns byte offsets, at multiples of `alignment`, in memory that is allocated later."""

    def __init__(self, alignment: int, size: int = 0) -> None:
        self.alignment = alignment
        self.size = round_up(size, alignment)

    def allocate(self, size: int) -> int:
        """Reserve `size` bytes and return their offset."""
        offset = self.size
        self.size += round_up(size, self.alignment)
        return offset
