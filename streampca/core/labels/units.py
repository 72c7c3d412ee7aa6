"""Units of measure, as far as it takes to tell that two spellings mean the same."""

import re
from collections import Counter

# Each symbol, and its other spellings in lower case and without any plural s
_SPELLINGS = {
    "K": "k kelvin degk degreek degreesk degreekelvin degreeskelvin",
    "degC": "c celsiu degc degreec degreesc degreecelsiu degreescelsiu",
    "degF": "fahrenheit degf degreef degreesf degreefahrenheit degreesfahrenheit",
    "m": "meter metre",
    "nm": "nanometer nanometre",
    "um": "µm μm micron micrometer micrometre",
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "km": "kilometer kilometre",
    "s": "sec second",
    "h": "hr hour",
    "d": "day",
    "kg": "kilogram",
    "g": "gram",
    "Pa": "pa pascal",
    "hPa": "hpa mb mbar millibar",
    "W": "watt",
    "V": "volt",
    "psu": "psu",
    "ppm": "ppm",
    "ppb": "ppb",
    "ppmv": "ppmv",
    "ppbv": "ppbv",
    "%": "percent",
    "1": "1 none dimensionles unitles fraction",
}
_SYMBOLS = {each: symbol for symbol, spellings in _SPELLINGS.items() for each in spellings.split()}
_FACTOR = re.compile(r"(/?)\s*([^\W\d_]+|%)(?:\*\*|\^)?([-+]?\d+)?[\s.*]*")


def canonical_units(units: str) -> str:
    """Return one spelling for all of `m/s`, `m s-1` and `meters s**-1`.

    Text that is no product of powers, such as `1e-3 kg`, stays as it is.
    """
    text = units.strip().replace("°", "deg").replace(" per ", "/")
    text = re.sub(r"(?i)\b(deg(?:rees?)?)[ _]+", r"\1", text)
    if _FACTOR.sub("", text) or _symbol(text) == "1":
        return _symbol(text) or text
    powers = Counter[str]()
    for divides, name, power in _FACTOR.findall(text):
        powers[_symbol(name) or name] += int(power or 1) * (-1 if divides else 1)
    return " ".join(f"{name}{power}" for name, power in sorted(powers.items()))


def _symbol(name: str) -> str | None:
    lower = name.lower()
    return _SYMBOLS.get(lower) or (_SYMBOLS.get(lower.removesuffix("s")) if lower[2:] else None)
