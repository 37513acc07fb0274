"""Runs a driver's constructor with no instrument.

Many constructors ask the instrument for its model or its mode, and fail on an answer that they
do not know. So answers are tried, from the words in the driver's own code, until one run gets
through. Whatever may depend on such an answer is no fact, and must not enter a draft as one.
"""

# mypy: disable-error-code="import-not-found,import-untyped"

import ast
import functools
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import pyvisa

from .isolation import isolated

ADDRESS = "tcp://stand-in.invalid:1"

_MAX_RUNS = 1500
_COST_OF_A_WHOLE_RUN = 15
_MAX_EXCHANGES = 5000
_MAX_READS_IN_A_ROW = 100
#: How many of the questions before a failure may be to blame for it.
_SUSPECTS = 3
_IDENTITY = "*IDN?"
_NUMBERS = ["1", "0", *(",".join(digit * count) for count in range(2, 9) for digit in "10")]

#: Gives the answers that instruments are known to give to a question.
Known = Callable[[str], list[str]]


class _Endless(BaseException):
    """The constructor waits for another answer."""


@dataclass
class Run:
    """One run of a constructor, with an answer for each question."""

    answers: dict[str, str]
    sent: list[str] = field(default_factory=list)
    asked: list[str] = field(default_factory=list)
    error: BaseException | None = None
    #: Some constructors only warn of an answer, and leave out most of their parameters.
    has_warned: bool = False
    _reads_in_a_row: int = 0

    def write(self, command: str | bytes, *_: object, **__: object) -> int:
        text = command.decode("latin1") if isinstance(command, bytes | bytearray) else command
        self.sent.append(text.strip())
        self._reads_in_a_row = 0
        self._count()
        return len(command)

    def read(self, *_: object, **__: object) -> str:
        self.asked.append(self.sent[-1] if self.sent else "")
        self._count()
        self._reads_in_a_row += 1
        # Some constructors read until nothing more comes.
        if self._reads_in_a_row > _MAX_READS_IN_A_ROW:
            raise pyvisa.VisaIOError(pyvisa.constants.StatusCode.error_timeout)
        return self.answers.get(self.asked[-1], "0")

    def query(self, command: str, *_: object, **__: object) -> str:
        self.write(command)
        return self.read()

    def _count(self) -> None:
        if len(self.sent) + len(self.asked) > _MAX_EXCHANGES:
            raise _Endless("the constructor waits for a certain answer")

    def frames(self) -> list[tuple[Any, int]]:
        return list(traceback.walk_tb(self.error.__traceback__ if self.error else None))

    def progress(self) -> tuple[bool, bool, int, list[int]]:
        is_through = self.error is None
        lines = [line for _, line in self.frames()]
        return is_through, is_through and not self.has_warned, len(set(self.sent)), lines


def construct(target: type, connect: Callable[[str], None], known: Known = lambda _: []) -> Run:
    """The run that got through, or else the one that got furthest. It is the last that was made."""
    last = best = _run(connect, {_IDENTITY: f"Vendor,{_models(target)[0]},0,99.0.0"})
    trials, runs_left = _trials(best, target, known), _MAX_RUNS
    while runs_left > 0 and (best.error or best.has_warned) and (answers := next(trials, None)):
        last = _run(connect, answers)
        runs_left -= 1 if last.error else _COST_OF_A_WHOLE_RUN
        if last.progress() > best.progress():
            best, trials = last, _trials(last, target, known)
    return best if last is best else _run(connect, best.answers)


def _run(connect: Callable[[str], None], answers: dict[str, str]) -> Run:
    run = Run(answers)
    resource = _Resource(run)
    with (
        isolated() as logged,
        mock.patch("pyvisa.ResourceManager", lambda *_, **__: resource),
        mock.patch("socket.socket", lambda *_, **__: resource),
        mock.patch("ctypes.CDLL", lambda *_, **__: _Library(run)),
        mock.patch("ctypes.cdll.LoadLibrary", lambda *_: _Library(run)),
    ):
        try:
            connect(ADDRESS)
        except (Exception, _Endless) as error:  # noqa: BLE001 - any may follow from an answer
            run.error = error
    run.has_warned = any(it.levelno >= logging.WARNING for it in logged)
    return run


class _Resource:
    """A resource manager, its resource and a socket in one. What it lacks does nothing."""

    resource_name = "TCPIP0::stand-in.invalid::1::SOCKET"
    interface_type = pyvisa.constants.InterfaceType.tcpip
    read_termination = write_termination = "\n"
    timeout, bytes_in_buffer = 1000, 0

    def __init__(self, run: Run) -> None:
        self.write = self.write_raw = self.send = self.sendall = run.write
        self.read, self.query = run.read, run.query
        self.read_raw = self.read_bytes = self.recv = lambda *_, **__: run.read().encode()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return pyvisa.resources.SerialInstrument

    def __call__(self, *_: object, **__: object) -> "_Resource":
        return self

    def __getattr__(self, name: str) -> "_Resource":
        if name.startswith("_"):
            raise AttributeError(name)
        return self


class _Library:
    """A vendor's library. Each function answers as a question with its name is answered."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *_: int(self._run.query(f"{name}()"))


def _trials(failed: Run, target: type, known: Known) -> Iterator[dict[str, str]]:
    """The failed run's answers, each time with one of them changed."""
    suspects = list(dict.fromkeys(reversed(failed.asked)))[:_SUSPECTS]
    if _IDENTITY in failed.asked and _IDENTITY not in suspects:
        suspects.append(_IDENTITY)
    for question in suspects:
        yield from (failed.answers | {question: it} for it in known(question))
    near = list(_words_near(failed))
    for words in (_models(target) + near, _words_of(target)):
        for question in suspects:
            for answer in dict.fromkeys(_answers(question, failed, words)):
                yield failed.answers | {question: answer}


def _answers(question: str, failed: Run, words: list[str]) -> Iterator[str]:
    if question != _IDENTITY:
        yield from _NUMBERS + words
        return
    vendor, model, *others = [*failed.answers[_IDENTITY].split(","), "0"]
    rest = ",".join(others[:2])
    for word in (it for it in words if "," not in it):
        yield f"{vendor},{word},{rest}"
        yield f"{word},{model},{rest}"


def _models(target: type) -> list[str]:
    """The class `Keithley2602B` may be for the model `2602B`."""
    name = target.__name__
    starts = [it.start() for it in re.finditer(r"[A-Z]?\d+", name)]
    return [name[start:] for start in [*starts, *range(len(name))]]


def _words_near(failed: Run) -> Iterator[str]:
    """The texts that the failing code had at hand, such as the codes of a mapping."""
    for frame, _ in reversed(failed.frames()):
        owner = frame.f_locals.get("self")
        held = [*frame.f_locals.values(), *getattr(owner, "__dict__", {}).values()]
        for item in [*frame.f_code.co_consts, *held]:
            is_collection = type(item) in (dict, list, tuple, set, frozenset)
            words = (str(it) for it in item if isinstance(it, str | int)) if is_collection else ()
            yield from sorted(filter(_is_word, words))


def _words_of(target: type) -> list[str]:
    modules = [sys.modules[it.__module__] for it in target.__mro__[:3]]
    return [word for it in modules for word in _words_in(getattr(it, "__file__", None))]


@functools.cache
def _words_in(file: str | None) -> list[str]:
    if not file or not file.endswith(".py"):
        return []
    nodes = ast.walk(ast.parse(Path(file).read_bytes()))
    values = (it.value for it in nodes if isinstance(it, ast.Constant))
    return [it for it in values if isinstance(it, str) and _is_word(it)]


def _is_word(text: str) -> bool:
    """Lower-case words are mostly Python's names, and no instrument's answers."""
    return bool(re.fullmatch(r"[\w .,+\"-]{1,32}", text)) and not text.islower()
