"""Tango, through PyTango. A name is an attribute, `attribute/set_point`, or a `Command()`."""

# mypy: disable-error-code="import-not-found,import-untyped"
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tango

from labfabric.adapter import Failed, Offline, Silent
from labfabric.systems.relay import Call, graded, serve

_UNCERTAIN = (tango.AttrQuality.ATTR_WARNING, tango.AttrQuality.ATTR_ALARM)


class Tango:
    def __init__(self, address: str, call: Call) -> None:
        if not address.startswith("tango://"):
            raise Offline("write tango://HOST:PORT/DOMAIN/FAMILY/MEMBER")
        self._is_lost = False
        self._timeout_s = 0.0
        try:
            self._device = tango.DeviceProxy(address)
            # By default, Tango sends a command again after a broken connection, and answers a read
            # from the server's polling buffer.
            self._device.set_transparency_reconnection(False)
            self._device.set_source(tango.DevSource.DEV)
            self._allow(call)
            # With the types at hand, a stop needs no reply before it goes out.
            self._attributes = {
                it.name.lower(): it for it in self._device.attribute_list_query_ex()
            }
            self._commands = {it.cmd_name.lower(): it for it in self._device.command_list_query()}
        except tango.DevFailed as error:
            print(error)
            raise Offline(f"Tango says {error.args[-1].reason}; the log has more") from error

    def is_connected(self) -> bool:
        return not self._is_lost

    def close(self) -> None:
        self._is_lost = True

    def read(self, call: Call) -> object:
        if call.name.endswith("()"):
            return self.command(call)
        name = call.name.removesuffix("/set_point")
        with self._translated():
            self._allow(call)
            reading = self._device.read_attribute(name)
        value = _plain(reading.value if name == call.name else reading.w_value)
        if reading.quality == tango.AttrQuality.ATTR_INVALID:
            return graded(None, "BAD", reading.quality.name)
        # An alarm is about the measured value, and not about what was asked for.
        if reading.quality in _UNCERTAIN and name == call.name:
            return graded(value, "UNCERTAIN", reading.quality.name)
        return value

    def command(self, call: Call, *value: Any) -> object:
        name = call.name.removesuffix("()").lower()
        is_command = call.name.endswith("()")
        known = self._commands if is_command else self._attributes
        if name not in known:
            kind = "commands" if is_command else "attributes"
            raise Failed(f"the device's {kind} are {', '.join(known)}")
        with self._translated():
            self._allow(call)
            call.check_in_time()
            if not is_command:
                self._device.write_attribute(known[name], *value)
                return None
            argument = tango.DeviceData()
            if value:
                argument.insert(known[name].in_type, *value)
            return _plain(self._device.command_inout(name, argument))

    def _allow(self, call: Call) -> None:
        if call.timeout_s != self._timeout_s:
            self._device.set_timeout_millis(round(call.timeout_s * 1000))
            self._timeout_s = call.timeout_s

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (tango.ConnectionFailed, tango.CommunicationFailed) as error:
            self._is_lost = True
            raise Silent(error.args[-1].reason) from error
        except tango.DevFailed as error:
            raise Failed(f"{error.args[0].reason}: {error.args[0].desc.strip()}") from error
        except (TypeError, OverflowError) as error:
            # PyTango converts a value before it sends anything.
            raise Failed(f"the value does not fit the device's type: {error}") from error


def _plain(value: Any) -> object:
    return value.name if isinstance(value, tango.DevState) else value


if __name__ == "__main__":
    serve(Tango)
