"""What a driver offers, as far as its library states it. None stands for "not stated"."""

import enum
import inspect
import math
import numbers
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from . import units

Scalar = bool | int | float | str

#: The longest list that a profile may have.
MAX_ENTRIES = 64
#: Cautions against what no instrument confirms.
NO_GETTER, ONLY_HELD = "the instrument cannot be asked for it", "only the driver holds it"
KINDS = {"float": "number", "int": "integer", "bool": "boolean", "str": "string"}

# Getters that empty a queue, clear a register, or keep the instrument busy.
_DISTURBING_NAME = re.compile(r"(^|_)(errors?|events?|esr|stb|opc|self_?test|calibrat\w*)(_|$)")
_DISTURBING_QUERY = re.compile(r"ERR|EVEN|\*(ESR|STB|OPC|TST|CAL)", re.IGNORECASE)


@dataclass
class Value:
    """A property, or an input of a method."""

    #: The way to it from the instrument, such as `smua.volt`.
    path: str
    summary: str = ""
    kind: str | None = None
    #: In UCUM.
    unit: str | None = None
    #: The library's own word for the unit, where that is no certain UCUM.
    unit_hint: str = ""
    range: tuple[float, float] | None = None
    choices: list[Scalar] | None = None
    #: What the library says of the range, where that is not enough for a limit.
    range_hint: str = ""
    is_writable: bool = False
    #: The property that shows an input's effect.
    shown_by: str | None = None
    #: Why a draft has it only on request.
    caution: str = ""

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def state_unit(self, word: str | None) -> None:
        self.unit = units.ucum(word or "")
        self.unit_hint = word if word and not self.unit else ""

    def state_range(self, low: object, high: object) -> None:
        bounds = [it for it in map(_scalar, (low, high)) if isinstance(it, int | float)]
        # Libraries write a huge number for "no bound".
        if len(bounds) == 2 and all(abs(it) < 2**53 for it in bounds):
            self.range = (bounds[0], bounds[1])
        elif any(abs(it) < 2**53 for it in bounds):
            self.range_hint = f"the driver takes {low} to {high}"

    def state_choices(self, choices: Iterable[object]) -> None:
        plain = list(dict.fromkeys(it for it in map(_scalar, choices) if it is not None))
        types = {type(it) for it in plain}
        if types == {bool}:
            self.kind = "boolean"
        elif types and types <= {int, float}:
            self.kind = "number" if float in types else "integer"
            plain.sort()
            if len(plain) > MAX_ENTRIES:
                self.state_range(plain[0], plain[-1])
            else:
                self.choices = plain
        elif types:
            self.kind, self.choices = "string", plain

    def doubt_range(self) -> None:
        """For a range that may be another with the real instrument, such as another model's."""
        if self.kind in ("number", "integer") and (self.range or self.choices):
            stated = "{} to {}".format(*self.range) if self.range else str(self.choices)
            self.range_hint = f"the driver asks the instrument first; without one it took {stated}"
            self.range = self.choices = None

    def check_getter(self, query: str = "") -> None:
        is_disturbing = _DISTURBING_NAME.search(self.name.lower()) or _DISTURBING_QUERY.search(
            query
        )
        if is_disturbing and not self.is_writable:
            self.caution = "reading it may clear or start something"


@dataclass
class Method:
    path: str
    summary: str = ""
    inputs: list[Value] = field(default_factory=list)
    output: Value | None = None
    #: It is a property with no getter, which takes its one input with no name.
    is_setter: bool = False
    #: The boolean property that is true until it has ended, if it returns earlier.
    runs_while: str | None = None
    #: Why a draft has it only on request.
    caution: str = ""
    #: Why no draft can have it.
    obstacle: str = ""

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


Member = Value | Method


def setter(value: Value) -> Method:
    """A property that can only be written cannot be read back, so it becomes an action."""
    return Method(value.path, value.summary, [value], is_setter=True, caution=NO_GETTER)


def first_sentence(text: str | None) -> str:
    paragraph = " ".join((text or "").strip().split("\n\n")[0].split())
    return re.split(r"(?<=[\w)]{2}\.) ", paragraph)[0].removesuffix("(dynamic)").strip()[:200]


def methods(owner: type, prefix: str, is_own: Callable[[type], bool]) -> Iterator[Method]:
    """The public methods of a class, but for those that it has from the library's own bases."""
    names = (name for base in owner.__mro__ if is_own(base) for name in vars(base))
    for name in dict.fromkeys(names):
        function = inspect.getattr_static(owner, name)
        if inspect.isfunction(function) and not name.startswith("_"):
            yield _method(prefix + name, function, inspect.getdoc(function) or "")


def required(function: Callable[..., object]) -> list[inspect.Parameter]:
    """The arguments that a class's function cannot do without, but for `self`."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = (it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD))
    return [it for it in named if it.default is it.empty]


def _method(path: str, function: Callable[..., object], doc: str) -> Method:
    method = Method(path, first_sentence(doc), caution="a method")
    for parameter in required(function):
        said = re.search(
            rf"^\s*(?::param (?:\w+ )?)?{parameter.name}\b[^:\n]*:(.*)", doc, re.MULTILINE
        )
        value = Value(parameter.name, first_sentence(said[1] if said else ""), is_writable=True)
        is_sole = len(required(function)) == 1 and not said
        value.unit = units.stated_in(method.summary if is_sole else value.summary)
        if parameter.annotation is not parameter.empty:
            _annotate(value, parameter.annotation)
            if value.kind is None:
                method.obstacle = f"its `{parameter.name}` is no single number, boolean or text"
        method.inputs.append(value)
    output = Value("result", unit=units.stated_in(method.summary))
    _annotate(output, inspect.signature(function).return_annotation)
    method.output = output if output.kind else None
    return method


def _annotate(value: Value, annotation: Any) -> None:
    if typing.get_origin(annotation) is typing.Literal:
        value.state_choices(typing.get_args(annotation))
        return
    written = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    names = set(re.findall(r"\w+", written)) - {"typing", "Optional", "Union", "None", "NoneType"}
    if names == {"int", "float"}:
        value.kind = "number"
    elif len(names) == 1:
        value.kind = KINDS.get(names.pop())


def _scalar(value: object) -> Scalar | None:
    if isinstance(value, enum.Enum):
        return _scalar(value.value) if isinstance(value, int | float | str) else None
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
