"""At 0.1° a state is 2.1 GB, so arithmetic on one goes a few channels at a time."""

_PIECE_ELEMENTS = 2**25


def pieces_of(count: int, elements_each: int) -> list[slice]:
    """Slices that cover `count` channels or tokens."""
    size = max(1, _PIECE_ELEMENTS // elements_each)
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]
