"""Channel Access, through caproto."""

# mypy: disable-error-code="import-not-found,import-untyped"
import os
import queue
from collections.abc import Callable
from typing import Any

from caproto import AccessRights, AlarmStatus, ChannelType, ErrorResponse
from caproto.threading.client import Context, VirtualCircuitManager

from labfabric.adapter import Failed, Silent
from labfabric.systems.epics.record import Record, Searches, is_number, whole, widen
from labfabric.systems.relay import POLL_S, Call

_INTEGERS = {
    ChannelType.INT: "h",
    ChannelType.LONG: "i",
    ChannelType.CHAR: "B",
    ChannelType.ENUM: "H",
}
_MAX_STRING_BYTES = 39


_process_message = VirtualCircuitManager._process_command


def _process_errors_too(circuit: Any, message: Any) -> None:
    """caproto drops a server's error message, so a request that was refused would seem lost."""
    _process_message(circuit, message)
    if isinstance(message, ErrorResponse):
        request = circuit.ioids.get(message.original_request.parameter2)
        if request and request["request"].ID == message.original_request.command:
            request["callback"](message)


VirtualCircuitManager._process_command = _process_errors_too


class ChannelAccess:
    def __init__(self, search_list: str, prefix: str) -> None:
        os.environ.update(EPICS_CA_ADDR_LIST=search_list, EPICS_CA_AUTO_ADDR_LIST="NO")
        self._context, self._prefix = Context(), prefix
        self._searches = Searches()
        self._is_stuck = False
        self._circuits: frozenset[Any] = frozenset()

    def is_connected(self) -> bool:
        return not self._is_stuck and not any(circuit.dead.is_set() for circuit in self._circuits)

    def close(self) -> None:
        self._is_stuck = True
        self._context.disconnect(wait=False)

    def read(self, call: Call) -> object:
        return self._get(self._find(call, is_put=False)).reading()

    def command(self, call: Call, *value: Any) -> None:
        pv = self._find(call, is_put=True)
        if not value:
            raise Failed("a put needs a `value`")
        if AccessRights.WRITE not in pv.access_rights:
            raise Failed("the IOC gives no write access")
        data, data_type = _encode(value[0], pv.channel.native_data_type)
        call.check_in_time()
        if call.is_stop:
            # A put with completion would wait for the one that it is meant to stop. The IOC
            # answers the get only after it has taken the put.
            pv.write(data, data_type=data_type, wait=False, notify=False)
            self._get(pv)
            return
        self._exchange(lambda **how: pv.write(data, data_type=data_type, **how), call)
        if is_number(value[0]):
            self._get(pv).check_not_clamped(value[0])

    def _find(self, call: Call, is_put: bool) -> Any:
        (pv,) = self._context.get_pvs(self._prefix + call.name)
        if not pv.connected:
            self._context.broadcaster.search_now()
        try:
            self._searches.wait(pv.channel_ready.wait, call, is_put)
        except Failed:
            # caproto never tries again after an IOC has answered a search and then not connected.
            is_searching = self._context._process_search_results_thread.is_alive()
            self._is_stuck = not self._circuits or not is_searching or pv.circuit_ready.is_set()
            raise
        self._circuits |= {pv.circuit_manager}
        return pv

    def _get(self, pv: Any) -> Record:
        native = pv.channel.native_data_type
        kind = "time" if native == ChannelType.STRING else "control"
        reply = self._exchange(lambda **how: pv.read(data_type=kind, **how))
        values = [_decode(it, native) for it in reply.data]
        is_single = pv.channel.native_data_count == 1 and len(values) == 1
        about = reply.metadata
        limits = [getattr(about, f"{end}_ctrl_limit", 0) for end in ("lower", "upper")]
        low, high = map(widen, limits) if native == ChannelType.FLOAT else limits
        alarm = AlarmStatus(about.status).name
        return Record(values[0] if is_single else values, about.severity, alarm, (low, high))

    def _exchange(self, request: Callable[..., object], put: Call | None = None) -> Any:
        """When caproto itself waits for a reply, it repeats the request after a lost connection."""
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        request(wait=False, callback=replies.put, timeout=None)
        if put:
            put.has_started = True
        while self.is_connected():
            try:
                reply = replies.get(timeout=POLL_S)
            except queue.Empty:
                continue
            if not reply.status.success:
                raise Failed(f"{reply.status.name}: {reply.status.description}")
            return reply
        raise Silent("the connection was lost")


def _decode(item: Any, native: Any) -> object:
    if native == ChannelType.STRING:
        return item.decode(errors="replace")
    if native == ChannelType.FLOAT:
        return widen(float(item))
    return float(item) if native == ChannelType.DOUBLE else int(item)


def _encode(value: Any, native: Any) -> tuple[list[Any], Any]:
    if isinstance(value, str) or native == ChannelType.STRING:
        text = str(value).encode()
        if len(text) > _MAX_STRING_BYTES:
            raise Failed(f"Channel Access carries a text of up to {_MAX_STRING_BYTES} bytes")
        return [text], ChannelType.STRING
    values = value if isinstance(value, list) else [value]
    if code := _INTEGERS.get(native):
        return [whole(it, code) for it in values], native
    return [float(it) for it in values], native
