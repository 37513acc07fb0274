"""Alarms, which benches judge, and the receivers that are notified of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .records import Json
from .transport import Transport

_TEST_WITHIN_S = 30


class Alarms:
    """`client.alarms`. Anyone may list them; the rest is for operators."""

    def __init__(self, transport: Transport, device_id: Callable[[str], str]) -> None:
        self._transport = transport
        self._device_id = device_id

    def list(self) -> list[Json]:
        """Every alarm, with its `id`, `state`, `severity`, `message` and `guidance`."""
        return [*self._call("list")["alarms"]]

    def set(self, id: str, device: str, field: str, **rule: Any) -> Json:
        """Has the device's bench watch a field, and returns once it does.

        `rule` takes the parameters of `x-fabric.alarms.set`, such as `max=60, action="safe"`.
        """
        return self._call("set", id=id, device_id=self._device_id(device), field=field, **rule)

    def remove(self, id: str) -> Json:
        """Removes a rule that an operator set."""
        return self._call("remove", id=id)

    def acknowledge(self, id: str, reason: str) -> Json:
        """Says that you know of the alarm, which ends its latch and its escalation."""
        return self._call("acknowledge", id=id, reason=reason)

    def shelve(self, id: str, for_s: float, reason: str, *, suspend_action: bool = False) -> Json:
        """Holds back its notifications, and if asked its action. With no time, that ends."""
        for_ms = round(for_s * 1000)
        return self._call(
            "shelve", id=id, for_ms=for_ms, reason=reason, suspend_action=suspend_action
        )

    def _call(self, verb: str, **params: Any) -> Json:
        return self._transport.call(f"x-fabric.alarms.{verb}", params, None)


class Receivers:
    """`client.receivers`, for operators."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def list(self) -> list[Json]:
        """Every receiver, as it was set."""
        return [*self._transport.call("x-fabric.receivers.list", {}, None)["receivers"]]

    def set(self, name: str, **receiver: Any) -> None:
        """Adds or replaces a receiver, with the parameters of `x-fabric.receivers.set`."""
        self._transport.call("x-fabric.receivers.set", {"name": name, **receiver}, None)

    def remove(self, name: str) -> None:
        """Removes a receiver."""
        self._transport.call("x-fabric.receivers.remove", {"name": name}, None)

    def test(self, name: str) -> None:
        """Sends it a test, and raises unless it takes that."""
        self._transport.call("x-fabric.receivers.test", {"name": name}, _TEST_WITHIN_S)
