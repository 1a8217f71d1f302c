"""Scores as people read them."""

BEST_CASE_NOTE = (
    "Best case: the forecaster was given the analysis at its boundary, which is left out of every score. "
    "With a forecast at the boundary, as in operation, its errors will be larger."
)


def rounded(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
