"""Calls on threads of their own, which their caller can withdraw as Ctrl-C would a script's."""

import contextvars
import os
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from .background import in_background

T = TypeVar("T")

#: Gets the reason once the call is withdrawn.
_withdrawal: contextvars.ContextVar[queue.SimpleQueue[str]] = contextvars.ContextVar("withdrawal")


class Withdrawn(BaseException):
    """The caller no longer wants this call. It is raised once, where the SDK waits or would act."""


class Job(Generic[T]):
    """Starts `work` at once, with the caller's context variables."""

    def __init__(self, work: Callable[[], T], context: contextvars.Context | None = None) -> None:
        self._withdrawal = queue.SimpleQueue[str]()
        own = contextvars.copy_context() if context is None else context
        own.run(_withdrawal.set, self._withdrawal)
        self.outcome = in_background(lambda: own.run(work))

    def withdraw(self, reason: str) -> None:
        self._withdrawal.put(reason)


def sleep(seconds: float) -> None:
    """Every pause of the SDK is this one, so that a withdrawn call ends in it."""
    withdrawal = _withdrawal.get(None)
    if withdrawal is None:
        time.sleep(seconds)
        return
    with suppress(queue.Empty):
        raise Withdrawn(withdrawal.get(timeout=seconds))


def can_block() -> bool:
    """Whether this thread may wait in a socket: only Ctrl-C can withdraw its call, and ends that
    wait. On Windows it would not."""
    return os.name == "posix" and _withdrawal.get(None) is None


def check() -> None:
    """Raises if the call has been withdrawn."""
    if _withdrawal.get(None):
        sleep(0)
