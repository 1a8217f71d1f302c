"""Scores as people read them."""


def rounded(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
