"""Runs a code file and writes its ledger. `labfabric run` starts this module."""

import atexit
import hashlib
import json
import os
import signal
import sys
import traceback
import types
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TextIO

from . import ledger
from .ending import script as running_script
from .errors import AuthError, MhsError, OutcomeUnknown, TransportError, mistake
from .records import Json

_EXIT_USAGE = 2
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class Ending:
    """How a script ended, in the words of the ledger and the exit codes of CORE-137."""

    outcome: str
    error: Json | None
    exit_code: int


def main() -> NoReturn:
    """Takes `[--json] -- SCRIPT [ARGUMENT]...`."""
    match sys.argv[1:]:
        case ["--json", "--", script, *arguments]:
            report: TextIO | None = _take_stdout()
        case ["--", script, *arguments]:
            report = None
        case _:
            print("usage: labfabric run [OPTIONS] SCRIPT [ARGUMENT]...", file=sys.stderr)
            sys.exit(_EXIT_USAGE)
    try:
        source, book = _prepare(script, arguments)
    except MhsError as error:
        if report:
            print(json.dumps({"error": _describe(error)}), file=report, flush=True)
        else:
            print(f"error: {error.message}. {error.remediation}".rstrip(), file=sys.stderr)
        sys.exit(_EXIT_USAGE)

    ledger.current = book
    ending, pid = Ending("interrupted", None, 130), os.getpid()
    # Registered first, it runs last: after the script's threads, exit handlers and open sessions.
    atexit.register(lambda: _finish(book, ending, report) if os.getpid() == pid else None)
    for number in _INTERRUPTS:
        signal.signal(number, signal.default_int_handler)
    ending = _execute(source, script, arguments)
    sys.exit(ending.exit_code)


def _take_stdout() -> TextIO:
    """Sends all that the script and its children print to stderr, and gives the real stdout."""
    stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return stdout


def _prepare(script: str, arguments: list[str]) -> tuple[bytes, ledger.Ledger]:
    try:
        source = Path(script).read_bytes()
    except OSError as error:
        raise mistake(f"cannot read {script}: {error.strerror}") from None
    if b"\0" in source:
        raise mistake(f"{script} is UTF-16 or is not text", "Save it as UTF-8.")
    about = {
        "script": os.path.abspath(script),
        "script_sha256": hashlib.sha256(source).hexdigest(),
        "argv": arguments,
    }
    book = ledger.Ledger(Path.cwd(), about)
    try:
        # Nothing acts unless the ledger can be written. This one stays if the process is killed.
        book.write("unclosed", None, None)
    except OSError as error:
        message = f"cannot write the ledger in {book.path.parent}: {error.strerror}"
        raise mistake(message, "Start the run in a folder that you can write to.") from None
    return source, book


def _execute(source: bytes, script: str, arguments: list[str]) -> Ending:
    """Runs the very bytes that were hashed, as `python script` would."""
    path = os.path.abspath(script)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)  # noqa: S102
    except BaseException as error:  # noqa: BLE001
        running_script.report(error)
        return _ended_by(error)
    running_script.report(None)
    return Ending("completed", None, 0)


def _ended_by(error: BaseException) -> Ending:
    """Says what Python would of an exception that ends the script."""
    if isinstance(error, KeyboardInterrupt):
        return Ending("interrupted", None, 130)
    if not isinstance(error, SystemExit):
        _print_failure(error)
        return _ending_of(error)
    if error.code is None or isinstance(error.code, int):
        return Ending("exited" if error.code else "completed", None, _status(error.code))
    print(error.code, file=sys.stderr)
    return Ending("exited", _describe(error), 1)


def _status(code: int | None) -> int:
    # The system keeps the low byte alone, which must not turn a failure into a success.
    return (code % 256 or 1) if code else 0


def _ending_of(error: BaseException) -> Ending:
    receipt = error.receipt if isinstance(error, MhsError) else None
    exit_code = 1
    if isinstance(error, AuthError):
        exit_code = 4
    elif receipt is None and isinstance(error, TransportError | OutcomeUnknown):
        exit_code = 3
    return Ending(receipt.status if receipt else "error", _describe(error), exit_code)


def _describe(error: BaseException) -> Json:
    if not isinstance(error, MhsError):
        return {"type": type(error).__name__, "message": str(error)}
    return {
        "mhs_code": error.code,
        "message": error.message,
        "retryable": error.retryable,
        "data": error.details,
        "remediation": error.remediation,
    }


def _print_failure(error: BaseException) -> None:
    """The traceback, without the runner's frame. A refusal needs none of the SDK's either."""
    shown = traceback.TracebackException.from_exception(error)
    del shown.stack[0]
    if isinstance(error, MhsError):
        frames = shown.stack
        inside = (
            n for n, it in enumerate(frames) if Path(it.filename).parent == Path(__file__).parent
        )
        del frames[next(inside, len(frames)) :]
    print("".join(shown.format()), end="", file=sys.stderr)


def _finish(book: ledger.Ledger, ending: Ending, report: TextIO | None) -> None:
    for number in _INTERRUPTS:
        signal.signal(number, signal.SIG_IGN)
    # The script ended well, but a session that it left open could not be closed in order.
    late = None if ending.exit_code else running_script.error_at_exit
    if late:
        ending = _ending_of(late)
    try:
        written = book.write(ending.outcome, ending.error, ending.exit_code)
    except OSError as error:
        print(f"error: cannot write the ledger {book.path}: {error.strerror}", file=sys.stderr)
        sys.stdout.flush()
        os._exit(ending.exit_code or 1)
    if report:
        print(json.dumps(written | {"file": str(book.path)}), file=report, flush=True)
    else:
        counts = f"receipts: {len(written['receipts'])}, lost answers: {len(written['lost'])}"
        print(f"{ending.outcome}; {counts}; ledger: {book.path}", file=sys.stderr)
    if late:
        sys.stdout.flush()
        os._exit(ending.exit_code)


if __name__ == "__main__":
    main()
