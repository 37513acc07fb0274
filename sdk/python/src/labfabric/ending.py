"""Whether a script's work ended well. If it did not, the outputs that it set are abandoned."""

import dis
import sys
import threading
import traceback
from types import FrameType
from typing import NoReturn

from .errors import MhsError

_MAX_REASON_CHARS = 200


def reason_of(error: BaseException | None) -> str | None:
    """An exception as a reason for the record. None if there is none, or it is `sys.exit(0)`."""
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return None
    return in_brief("".join(traceback.format_exception_only(error)))


def in_brief(reason: str) -> str:
    """One short line, so that no reason can get the call that carries it refused."""
    printable = "".join(it if it.isprintable() else " " for it in reason[:10_000])
    return " ".join(printable.split())[:_MAX_REASON_CHARS] or "no reason was given"


class Script:
    """How the main thread ended, which Python does not tell an exit handler.

    An uncaught exception stays in `sys.last_value`, but an exit status is kept nowhere. So this
    notes what `sys.exit` is given, and looks at whether the outermost frame ran to its end.
    """

    def __init__(self) -> None:
        #: An output that should have stayed on at the exit, and does not.
        self.error_at_exit: MhsError | None = None
        self._is_reported = False
        self._exception: BaseException | None = None
        self._outermost = _outermost_frame()
        self._exit = sys.exit
        sys.exit = self._noting_exit

    def report(self, exception: BaseException | None) -> None:
        """For `labfabric run`, which sees the script's end for itself."""
        self._is_reported, self._exception = True, exception

    def failure(self) -> str | None:
        """Why it failed. None while it runs, and if it ended well."""
        if threading.main_thread().is_alive():
            return None
        if self._is_reported:
            return reason_of(self._exception)
        # At a prompt or in a notebook, the last exception is an old mistake that a person saw.
        if hasattr(sys, "ps1") or self._outermost is None or _has_returned(self._outermost):
            return None
        if exception := getattr(sys, "last_value", None) or self._exception:
            return reason_of(exception)
        return "the script exited without closing its session, and its exit status is not known"

    def _noting_exit(self, status: str | int | None = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread() and not self._is_reported:
            self._exception = SystemExit(status)
        self._exit(status)


def _outermost_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    return frame


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


#: Made at import, since `sys.exit(main())` looks `sys.exit` up before any session is opened.
script = Script()
