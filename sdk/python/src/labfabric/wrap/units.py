"""Libraries' words for units, in UCUM. A word with two meanings has none here.

So `C` is neither the coulomb nor a temperature, `S` neither siemens, seconds nor samples, and
"degrees" neither an angle nor a temperature.
"""

import re

_SYMBOLS = {
    **{it: it for it in ("V", "A", "W", "Hz", "s", "m", "K", "T", "Ohm", "Pa", "bar", "g", "L")},
    "ohm": "Ohm",
    "Ω": "Ohm",
    "l": "L",
    "Sa": "{sample}",
}
_PREFIXES = {"": "", "µ": "u", "μ": "u", **{it: it for it in "pnumkMG"}}
_NAMES = {
    "volt": "V",
    "amp": "A",
    "ampere": "A",
    "watt": "W",
    "hertz": "Hz",
    "ohm": "Ohm",
    "second": "s",
    "sec": "s",
    "meter": "m",
    "metre": "m",
    "kelvin": "K",
    "tesla": "T",
    "farad": "F",
    "coulomb": "C",
    "gauss": "G",
    "gram": "g",
    "liter": "L",
    "litre": "L",
}
_PREFIX_NAMES = {"": "", "nano": "n", "micro": "u", "milli": "m", "kilo": "k", "mega": "M"}
_OTHERS = {
    "%": "%",
    "percent": "%",
    "dB": "dB",
    "dBm": "dB{mW}",
    "deg": "deg",
    "rad": "rad",
    "min": "min",
    "minute": "min",
    "minutes": "min",
    "hour": "h",
    "hours": "h",
    "rpm": "/min",
    "RPM": "/min",
    "div": "{div}",
    "oct": "{octave}",
    "ppm": "[ppm]",
    "Vpp": "V{pp}",
    "Vrms": "V{rms}",
    "V_rms": "V{rms}",
    "NPLC": "{PLC}",
    "ratio": "1",
    "Celsius": "Cel",
    "celsius": "Cel",
    "°C": "Cel",
    "degC": "Cel",
}
_BY_SYMBOL = _OTHERS | {
    prefix + symbol: code + unit
    for prefix, code in _PREFIXES.items()
    for symbol, unit in _SYMBOLS.items()
    if not (prefix and symbol == "Sa")
}
_BY_NAME = {
    prefix + name + plural: code + unit
    for prefix, code in _PREFIX_NAMES.items()
    for name, unit in _NAMES.items()
    for plural in ("", "s")
}

# "in volts", "in K/min" or "in volts per second", unless more of a unit or another one follows.
_STATED = re.compile(
    r"\bin (?:degrees? (?=[Cc]elsius|[Kk]elvin))?([^\s,.;:()]+(?: per \w+)?)"
    r"(?=$|[,.;:)]| \(| (?:of|for|from|between|which|that|with|to|when|on|at)\b)"
)


def ucum(word: str) -> str | None:
    parts = [it.strip() for it in re.split(r"/| per ", word)]
    codes = [_BY_SYMBOL.get(it) or _BY_NAME.get(it.lower(), "") for it in parts]
    return "/".join(codes) if all(codes) else None


def stated_in(sentence: str) -> str | None:
    """The unit of a sentence such as "Control the level in volts.", if it has exactly one."""
    found = {ucum(it) for it in _STATED.findall(sentence)} - {None}
    has_alternative = re.search(r"\b(or|depend\w*)\b", sentence)
    return found.pop() if len(found) == 1 and not has_alternative else None
