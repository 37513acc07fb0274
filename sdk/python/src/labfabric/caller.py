"""Where a call comes from, even if `labfabric.aio` runs it on another thread."""

import contextvars
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Self


@dataclass(frozen=True)
class Caller:
    #: The exception that its code is handling.
    exception: BaseException | None
    #: The top-level code that it runs in, innermost first: a notebook's cell, a line at a prompt,
    #: a script. A thread has none.
    cells: tuple[FrameType, ...]

    @classmethod
    def here(cls) -> Self:
        cells = []
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_code.co_name == "<module>":
                cells.append(frame)
            frame = frame.f_back
        return cls(sys.exception(), tuple(cells))

    def follows(self, cell: FrameType | None) -> bool:
        """Whether that cell has ended, and this is a later one."""
        return bool(cell and self.cells) and cell not in self.cells


_stand_in: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")


def current() -> Caller:
    return _stand_in.get(None) or Caller.here()


def context() -> contextvars.Context:
    """One in which another thread's calls count as made from here."""
    carried = contextvars.copy_context()
    carried.run(_stand_in.set, Caller.here())
    return carried
