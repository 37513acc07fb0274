"""Work on threads that never keep the process alive."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

log = logging.getLogger("labfabric")

T = TypeVar("T")


def in_background(work: Callable[[], T], future: Future[T] | None = None) -> Future[T]:
    """Starts `work` at once, on a thread of its own."""
    outcome: Future[T] = future or Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001
            outcome.set_exception(error)

    threading.Thread(target=run, name="labfabric", daemon=True).start()
    return outcome
