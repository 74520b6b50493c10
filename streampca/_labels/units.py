"""Tell whether two spellings name the same units. Nothing is ever converted."""

import re
from collections import Counter
from typing import Any

_SPELLINGS = {
    "K": "k kelvin kelvins degk degreek degreesk degreekelvin degreeskelvin °k",
    "degC": "c celsius degc degreec degreesc degreecelsius degreescelsius °c centigrade",
    "degF": "fahrenheit degf degreef degreesf degreesfahrenheit °f",
    "m": "meter meters metre metres gpm",
    "mm": "millimeter millimeters millimetre millimetres",
    "s": "sec second seconds",
    "day": "d days",
    "Pa": "pa pascal pascals",
    "hPa": "hpa mb mbar millibar millibars hectopascal hectopascals",
    "%": "percent",
    "1": "fraction (0-1) dimensionless unitless none -",
    "psu": "psu pss pss78 1e-3 0.001",
}
_WORDS = {word: plain for plain, words in _SPELLINGS.items() for word in words.split()}
_FACTOR = re.compile(r"(/?)\s*([^\W\d]+)(-?\d+)?[\s.*]*")


def plain_units(units: Any) -> str | None:
    """Return one spelling for "m/s", "m s**-1" and "meters s-1"; None if no units are given."""
    text = re.sub(r"\*\*|\^", "", str(units or "")).strip()
    if word := _WORDS.get(re.sub(r"[\s_]", "", text).lower()):
        return word
    if not text or _FACTOR.sub("", text):
        return text or None
    powers = Counter[str]()
    for slash, name, power in _FACTOR.findall(text):
        powers[_WORDS.get(name.lower(), name)] += int(power or 1) * (-1 if slash else 1)
    factors = (name if power == 1 else f"{name}{power}" for name, power in sorted(powers.items()))
    return " ".join(factors)


def differ(a: Any, b: Any) -> bool:
    ours, theirs = plain_units(a), plain_units(b)
    return ours is not None and theirs is not None and ours != theirs
