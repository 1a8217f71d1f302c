"""Conversion from the units that a file states to the catalogue's."""

import re
from functools import cache

from baguan.storage.variables import GRAVITY, Variable

# For each unit of the catalogue, other spellings and units with their factor and offset.
_SAME = (1.0, 0.0)
_CELSIUS = ("c", "°c", "degc", "degreec", "degreesc", "celsius", "degreecelsius", "degreescelsius")
_METRES = ("m", "gpm", "meter", "meters", "metre", "metres")
_CONVERSIONS: dict[str, dict[str, tuple[float, float]]] = {
    "K": dict.fromkeys(("kelvin", "degk", "degreek", "degreesk"), _SAME) | dict.fromkeys(_CELSIUS, (1.0, 273.15)),
    "Pa": dict.fromkeys(("pascal", "pascals"), _SAME)
    | dict.fromkeys(("hpa", "mb", "mbar", "millibar", "millibars", "hectopascal"), (100.0, 0.0))
    | {"kpa": (1000.0, 0.0)},
    "m2 s-2": {"jkg-1": _SAME, "dam": (10 * GRAVITY, 0.0)} | dict.fromkeys(_METRES, (GRAVITY, 0.0)),
    "m s-1": {"kmh-1": (1 / 3.6, 0.0)} | dict.fromkeys(("kt", "knot", "knots"), (1852 / 3600, 0.0)),
    "kg kg-1": {"1": _SAME, "gkg-1": (1e-3, 0.0)},
    "kg m-2": {"mm": _SAME},
    "J m-2": {"wm-2s": _SAME, "wsm-2": _SAME, "kjm-2": (1e3, 0.0), "mjm-2": (1e6, 0.0), "whm-2": (3600.0, 0.0)},
    "m": dict.fromkeys((*_METRES, "mofwaterequivalent"), _SAME) | dict.fromkeys(("mm", "kgm-2"), (1e-3, 0.0)),
    "1": dict.fromkeys(("0-1", "fraction", "proportion", "dimensionless", "numeric"), _SAME)
    | dict.fromkeys(("%", "percent"), (0.01, 0.0)),
    "rad": dict.fromkeys(("radian", "radians"), _SAME),
}


@cache
def _plain(units: str) -> str:
    """`m s**-1`, `m/s` and `m s^-1` all become `ms-1`."""
    text = re.sub(r"[\s*^_.()]", "", units.lower().replace("²", "2").replace("⁻", "-").replace("¹", "1"))
    return re.sub(r"/([a-z]+)(\d?)", lambda match: f"{match[1]}-{match[2] or 1}", text)


def conversion(units: str, variable: Variable) -> tuple[float, float] | None:
    """The factor and offset that give the variable's units, or None if these units cannot be it.

    Values without stated units are taken to be right, and are still held to the plausible range.
    """
    stated = _plain(units)
    if variable.categorical or stated in ("", "~", "unknown", _plain(variable.units)):
        return _SAME
    return _CONVERSIONS.get(variable.units, {}).get(stated)
