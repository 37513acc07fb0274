"""The SDK for asyncio. Cancelling a task cancels the operation that it waits for.

    async with labfabric.aio.connect() as lab, lab.session("b1/pump") as session:
        dose = await session["pump"].call("pump", {...})

Every method is the blocking client's own, run on a thread. So the two cannot differ, and a stop
never waits in a pool.
"""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

from . import caller, client, settings
from .background import log
from .device import Device
from .errors import MhsError
from .operation import Operation
from .plan import Plan
from .session import Session
from .waiting import Job

_END = object()
_CANCELLED = "its task was cancelled"


def connect(
    *urls: str | Iterable[str],
    token: str | None = None,
    token_file: settings.File | None = None,
    ca_file: settings.File | None = None,
) -> Async:
    """As `labfabric.connect`. Nothing is sent until it is used."""
    return wrap(client.connect(*urls, token=token, token_file=token_file, ca_file=ca_file))


def wrap(blocking: object) -> Async:
    """A client, a session or a device of the blocking SDK, for asyncio."""
    return Async(type(blocking), lambda: blocking)


class Async:
    """An object of the SDK, whose methods are awaited and whose blocks are `async with`."""

    def __init__(self, kind: type, get: Callable[[], Any]) -> None:
        self._kind = kind
        self._get = get
        #: What an iterator gave to a task that had been cancelled. The next task gets it.
        self._unread: deque[Any] = deque()

    def __repr__(self) -> str:
        return f"<async {self._kind.__name__}>"

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._get()) if not name.startswith("_")]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if inspect.isfunction(getattr(self._kind, name, None)):
            return lambda *args, **options: Call(self._call(name, args, options))
        return _for_asyncio(getattr(self._get(), name))

    def __getitem__(self, name: str) -> Async:
        """A session's device. Its manifest is fetched when it is first used."""
        session = self._get()
        if not isinstance(session, Session):
            raise TypeError(f"a {self._kind.__name__} has no devices to look up")
        (device_id,) = session._select([name])
        return Async(Device, lambda: session[device_id])

    async def __aenter__(self) -> Self:
        self._get().__enter__()
        return self

    async def __aexit__(self, *raised: object) -> None:
        await _run(partial(self._get().__exit__, *raised), lambda _: None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._unread:
            item = self._unread.popleft()
        else:
            item = await _run(lambda: next(self._get(), _END), self._unread.append)
        if item is _END:
            raise StopAsyncIteration
        return item

    async def _call(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        given = [_for_thread(it) for it in args]
        named = {option: _for_thread(it) for option, it in options.items()}
        # Whoever chose a plan's id can find it again, and may only have been looking it up.
        undo = partial(_undo, is_new_plan=name == "submit" and not options.get("command_id"))
        return _for_asyncio(await _run(lambda: getattr(self._get(), name)(*given, **named), undo))


class Call(Coroutine[Any, Any, Any]):
    """A coroutine that `async with` and `async for` await by themselves."""

    def __init__(self, result: Coroutine[Any, Any, Any]) -> None:
        self._result = result
        self._entered: Any = None

    def __await__(self) -> Generator[Any, None, Any]:
        return self._result.__await__()

    def send(self, value: Any) -> Any:
        return self._result.send(value)

    def throw(self, *raised: Any) -> Any:
        return self._result.throw(*raised)

    def close(self) -> None:
        self._result.close()

    async def __aenter__(self) -> Any:
        self._entered = await self._result
        return await self._entered.__aenter__()

    async def __aexit__(self, *raised: object) -> None:
        await self._entered.__aexit__(*raised)

    async def __aiter__(self) -> AsyncIterator[Any]:
        async for item in await self._result:
            yield item


async def _run(work: Callable[[], Any], on_unwanted: Callable[[Any], None]) -> Any:
    """The result of `work`. If the task is cancelled, it waits until the work has wound down.

    A second cancellation ends that wait. A result that came too late goes to `on_unwanted`.
    """
    job = Job(work, caller.context())
    try:
        return await _end_of(job)
    except asyncio.CancelledError:
        job.withdraw(_CANCELLED)

        def wind_down() -> None:
            if job.outcome.exception() is None:
                on_unwanted(job.outcome.result())

        await _end_of(Job(wind_down))
        raise


async def _end_of(job: Job[Any]) -> Any:
    loop, has_ended = asyncio.get_running_loop(), asyncio.Event()
    job.outcome.add_done_callback(lambda _: _call_in(loop, has_ended.set))
    await has_ended.wait()
    return job.outcome.result()


def _call_in(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: Any) -> None:
    # The loop may have closed while the thread was at work.
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


def _undo(unwanted: Any, is_new_plan: bool) -> None:
    """Ends what a cancelled task began, since nobody has its handle."""
    try:
        if isinstance(unwanted, Operation):
            unwanted._give_up(_CANCELLED)
        elif isinstance(unwanted, Plan) and is_new_plan:
            unwanted.cancel(_CANCELLED)
        elif _is_handle(unwanted) and hasattr(unwanted, "__exit__"):
            unwanted.__exit__(None, None, None)
    except MhsError as error:
        log.warning("What a cancelled task began could not be ended: %s", error)


def _is_handle(value: object) -> bool:
    """Whether it is an object of the SDK that may call the facility, and no mere record."""
    is_ours = type(value).__module__.startswith(f"{__package__}.")
    return is_ours and not (dataclasses.is_dataclass(value) or isinstance(value, BaseException))


def _for_asyncio(value: Any) -> Any:
    return wrap(value) if _is_handle(value) or isinstance(value, Iterator) else value


def _for_thread(argument: Any) -> Any:
    """A callback, such as `on_progress`, runs in the event loop."""
    if isinstance(argument, Async):
        return argument._get()
    if inspect.iscoroutinefunction(argument):
        loop = asyncio.get_running_loop()
        return lambda *args: asyncio.run_coroutine_threadsafe(argument(*args), loop)
    if callable(argument):
        return partial(_call_in, asyncio.get_running_loop(), argument)
    return argument
