"""The oven of the starter profiles, behind each control system's own server library."""

import asyncio
import contextlib
import os
import socket
import struct
import threading
import time
import uuid
from queue import SimpleQueue

from cable import Cable
from facility import free_port
from oven import Oven, in_background

PREFIX = "OVEN:"
SILA_UUID = uuid.uuid4()


class WatchedOven(Oven):
    """Servers that push their values are told of each change."""

    def __init__(self):
        self.watchers = []
        super().__init__()

    def __setattr__(self, field, value):
        super().__setattr__(field, value)
        for watcher in self.watchers:
            watcher(field, value)


def sila_feature():
    def named(tag, name, rest):
        about = f"<DisplayName>{name}</DisplayName><Description>{name}</Description>"
        return f"<{tag}><Identifier>{name}</Identifier>{about}{rest}</{tag}>"

    def typed(kind):
        return f"<DataType><Basic>{kind}</Basic></DataType>"

    def command(name, parameter, kind, observable="No", response=""):
        takes = named("Parameter", parameter, typed(kind))
        return named("Command", name, f"<Observable>{observable}</Observable>{takes}{response}")

    def reading(name, kind, observable="No"):
        return named("Property", name, f"<Observable>{observable}</Observable>{typed(kind)}")

    members = [
        command("SetSetpoint", "Celsius", "Real"),
        command("SetHeating", "On", "Boolean"),
        command("Purge", "Volume", "Real"),
        command("Bake", "Seconds", "Real", "Yes", named("Response", "Peak", typed("Real"))),
        reading("Temperature", "Real"),
        reading("Setpoint", "Real"),
        reading("Heating", "Boolean"),
        reading("DoorShut", "Boolean"),
        reading("Pressure", "Real", "Yes"),
    ]
    attributes = (
        'xmlns="http://www.sila-standard.org" SiLA2Version="1.0" FeatureVersion="1.0" '
        'Originator="org.example" Category="tests"'
    )
    feature = named("Feature", "Oven", "".join(members))
    return feature.replace("<Feature>", f"<Feature {attributes}>")


def serve_sila(oven, **tls):
    """A bake takes its progress from `oven.bake`: a share, then None to end or an exception."""
    from sila2.framework import Feature
    from sila2.server import FeatureImplementationBase, SilaServer

    class Implementation(FeatureImplementationBase):
        Bake_default_lifetime_of_execution = None
        _Pressure_producer_queue = SimpleQueue()

        def get_Temperature(self, *, metadata):
            return oven.temperature

        def get_Setpoint(self, *, metadata):
            return oven.setpoint

        def get_Heating(self, *, metadata):
            return oven.heating

        def get_DoorShut(self, *, metadata):
            return oven.door == "shut"

        def Pressure_on_subscription(self, *, metadata):
            return None

        def SetSetpoint(self, celsius, *, metadata):
            oven.set("setpoint", celsius)

        def SetHeating(self, on, *, metadata):
            oven.set("heating", on)

        def Purge(self, volume, *, metadata):
            if not oven.purge(volume):
                raise ValueError("too much gas")

        def Bake(self, seconds, *, metadata, instance):
            steps = oven.bake
            oven.set("heating", True)
            instance.begin_execution()
            while (step := steps.get(timeout=120)) is not None:
                if isinstance(step, Exception):
                    raise step
                instance.progress = step
            return 10 * seconds

    server = SilaServer("Oven", "Oven", "An oven", "1.0", "https://example.org", SILA_UUID)
    server.set_feature_implementation(Feature(sila_feature()), Implementation(server))
    Implementation._Pressure_producer_queue.put(1013.25)
    port = free_port()
    if tls:
        server.start("127.0.0.1", port, enable_discovery=False, **tls)
    else:
        server.start_insecure("127.0.0.1", port, enable_discovery=False)
    return server, port


def serve_tango(oven):
    """A process can hold only one Tango server."""
    from tango import AttrQuality
    from tango.server import Device, attribute, command
    from tango.test_context import DeviceTestContext

    class TangoOven(Device):
        @attribute(dtype=float, max_warning=9000, max_alarm=9500)
        def temperature(self):
            quality = AttrQuality.ATTR_INVALID if oven.temperature < 0 else AttrQuality.ATTR_VALID
            return oven.temperature, time.time(), quality

        @attribute(dtype=float, max_value=110)
        def setpoint(self):
            return oven.setpoint

        @setpoint.write
        def setpoint(self, celsius):
            oven.set("setpoint", celsius)

        @attribute(dtype=bool)
        def heating(self):
            return oven.heating

        @heating.write
        def heating(self, on):
            oven.set("heating", on)

        @attribute(dtype=bool)
        def door_shut(self):
            return oven.door == "shut"

        @command(dtype_in=float)
        def Purge(self, volume):
            if not oven.purge(volume):
                raise ValueError("too much gas")

    port = free_port()
    server = DeviceTestContext(
        TangoOven,
        device_name="lab/oven/1",
        host="127.0.0.1",
        port=port,
        daemon=True,
        timeout=60,
        debug=0,
    )
    server.start()
    return server, port


def serve_channel_access(oven):
    """It takes searches and connections on one port number."""
    from caproto.asyncio.server import start_server
    from caproto.server import PVGroup, pvproperty

    def writer(field, convert):
        async def put(_group, _pv, value):
            oven.set(field, convert(value))

        return put

    async def purge(_group, _pv, volume):
        if not oven.purge(volume):
            raise ValueError("too much gas")

    class Pvs(PVGroup):
        Temperature = pvproperty(value=0.0, alarm_group="a")
        Setpoint = pvproperty(value=0.0, put=writer("setpoint", float), alarm_group="a")
        Heating = pvproperty(value=0, put=writer("heating", bool), alarm_group="a")
        DoorShut = pvproperty(value=0, alarm_group="a")
        Purge = pvproperty(value=0.0, put=purge, alarm_group="b")

    pvs = Pvs(prefix=PREFIX).pvdb
    for name, value in pv_values(oven).items():
        show_on_read(pvs[PREFIX + name], value)
    port = free_port()
    os.environ["EPICS_CA_SERVER_PORT"] = str(port)
    in_background(lambda: asyncio.run(start_server(pvs, interfaces=["127.0.0.1"])), port)
    return None, port


def show_on_read(pv, value):
    """A caproto getter would pass its value through the putter, and so into the oven's log."""
    read = pv.read

    async def read_afresh(data_type):
        await pv.write(value(), verify_value=False)
        return await read(data_type)

    pv.read = read_afresh


def pv_values(oven):
    return {
        "Temperature": lambda: float(oven.temperature),
        "Setpoint": lambda: float(oven.setpoint),
        "Heating": lambda: int(oven.heating),
        "DoorShut": lambda: int(oven.door == "shut"),
    }


def serve_pv_access(oven):
    """It takes searches and connections on one port number."""
    from p4p.nt import NTScalar
    from p4p.server import Server
    from p4p.server.thread import SharedPV

    values = pv_values(oven) | {"Purge": lambda: 0.0}
    pvs = {
        name: SharedPV(nt=NTScalar("d" if isinstance(value(), float) else "i"), initial=value())
        for name, value in values.items()
    }
    oven.watchers.append(lambda *_: [pvs[name].post(value()) for name, value in values.items()])

    def on_put(name, obey):
        @pvs[name].put
        def put(_pv, request):
            request.done(error="too much gas" if obey(request.value().real) is False else None)

    on_put("Setpoint", lambda celsius: oven.set("setpoint", celsius))
    on_put("Heating", lambda on: oven.set("heating", bool(on)))
    on_put("Purge", oven.purge)
    port = free_port()
    settings = {
        "EPICS_PVAS_INTF_ADDR_LIST": "127.0.0.1",
        "EPICS_PVAS_SERVER_PORT": str(port),
        "EPICS_PVAS_BROADCAST_PORT": str(port),
    }
    named = {PREFIX + name: pv for name, pv in pvs.items()}
    return Server([named], conf=settings, useenv=False), port


class EpicsCable(Cable):
    """It carries searches too, and makes their answers name its own port."""

    def __init__(self, target_port):
        super().__init__(target_port)
        self.searches = socket.socket(type=socket.SOCK_DGRAM)
        self.searches.bind(("127.0.0.1", self.port))
        threading.Thread(target=self._carry_searches, daemon=True).start()

    def _carry_searches(self):
        """Answers go to the client that searched last, which is the only one at work."""
        server, client = ("127.0.0.1", self.target_port), None
        while True:
            data, sender = self.searches.recvfrom(65536)
            if sender != server:
                client = sender
                self.searches.sendto(self._search(data), server)
            elif client:
                self.searches.sendto(self._answer(data), client)

    def _search(self, data):
        return data

    def _answer(self, data):
        # 16 bytes for the version, and then 24 bytes for each PV.
        for at in range(16 + 4, len(data), 24):
            data = self._with_own_port(data, at)
        return data

    def _with_own_port(self, data, at, order=">"):
        return data[:at] + struct.pack(f"{order}H", self.port) + data[at + 2 :]


class PvAccessCable(EpicsCable):
    """A put cannot go out before the server has told its type, so `hold` lets that reply pass."""

    PUT, INIT = 0x0B, 0x08

    def _search(self, data):
        return self._with_own_port(data, 32, byte_order(data))

    def _answer(self, data):
        return self._with_own_port(data, 40, byte_order(data))

    def _carry(self, source, sink, treat, echoes=False):
        if treat != self._reply:
            return super()._carry(source, sink, treat)
        held, holding = socket.socketpair()
        threading.Thread(target=super()._carry, args=(held, sink, treat), daemon=True).start()
        with holding, contextlib.suppress(OSError):
            while len(header := source.recv(8, socket.MSG_WAITALL)) == 8:
                is_control = header[2] & 1
                size = 0 if is_control else struct.unpack(f"{byte_order(header)}I", header[4:])[0]
                body = source.recv(size, socket.MSG_WAITALL) if size else b""
                is_type = not is_control and header[3] == self.PUT and body[4] & self.INIT
                (sink if is_type else holding).sendall(header + body)


def byte_order(header):
    return ">" if header[2] & 0x80 else "<"
