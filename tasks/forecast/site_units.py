"""The units that a site product may have in place of SI."""

# For each spelling: the SI units that it replaces, its label, and the factor and offset from those.
UNITS = {
    **dict.fromkeys(("c", "°c", "degc"), ("K", "°C", 1.0, -273.15)),
    **dict.fromkeys(("f", "°f", "degf"), ("K", "°F", 1.8, -459.67)),
    "hpa": ("Pa", "hPa", 0.01, 0.0),
    "mm": ("m", "mm", 1000.0, 0.0),
    "km/h": ("m s-1", "km/h", 3.6, 0.0),
    "knots": ("m s-1", "knots", 3600 / 1852, 0.0),
    "mph": ("m s-1", "mph", 1 / 0.44704, 0.0),
}


def conversions(names: list[str]) -> dict[str, tuple[str, float, float]]:
    """By SI units."""
    if unknown := [name for name in names if name.lower() not in UNITS]:
        raise ValueError(f"'{unknown[0]}' is none of C, F, hPa, mm, km/h, knots and mph")
    chosen = {UNITS[name.lower()][0]: UNITS[name.lower()][1:] for name in names}
    if len(chosen) < len(names):
        raise ValueError("give one unit for each quantity")
    return chosen | ({"m h-1": ("mm/h", 1000.0, 0.0)} if "m" in chosen else {})
