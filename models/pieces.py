"""At 0.1° a state is 2.1 GB, so arithmetic on one goes a few channels at a time."""

_PIECE_ELEMENTS = 2**25


def pieces_of(count: int, elements_each: int, most: int | None = None) -> list[slice]:
    """Slices that cover `count` channels or tokens, each of at `most` so many elements if it can be."""
    size = max(1, (most or _PIECE_ELEMENTS) // elements_each)
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]
