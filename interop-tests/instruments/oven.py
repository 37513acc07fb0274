"""The oven of the starter profiles, behind each protocol. What it logs is the judge."""

import asyncio
import contextlib
import http.server
import json
import struct
import threading

import asyncua
import paho.mqtt.client as paho
from facility import eventually, free_port, listens
from pymodbus import FramerType
from pymodbus.constants import ExcCodes
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice
from sinstruments.simulator import BaseDevice, TCPServer

MODEL = "ACME,OVEN,17"
# Longer than any one reply may be, and with every terminator in it.
TRACE = bytes(range(256)) * 400
# The oven refuses a purge of this volume.
TOO_MUCH = 499


class Oven:
    def __init__(self):
        self.renew()

    def renew(self):
        self.model, self.door, self.is_stuck = MODEL, "shut", False
        self.temperature, self.setpoint, self.heating = 21.5, 25.0, False
        self.log = []
        # Over MQTT: it obeys, and publishes no state.
        self.is_mute = False
        # It runs when the oven has purged, and has yet to say so.
        self.after_purge = lambda: None

    def state(self):
        fields = ["model", "door", "temperature", "setpoint", "heating"]
        return {field: getattr(self, field) for field in fields}

    def set(self, field, value):
        self.log.append((field, value))
        if not self.is_stuck:
            setattr(self, field, value)

    def purge(self, volume):
        if volume == TOO_MUCH:
            return False
        self.log.append(("purge", volume))
        self.after_purge()
        return True

    def purges(self):
        return [volume for what, volume in self.log if what == "purge"]


def in_background(serve, port):
    """The servers of this process end with it."""
    threading.Thread(target=serve, daemon=True).start()
    eventually(lambda: listens(port))
    return port


class LineOven(BaseDevice):
    def handle_message(self, line):
        oven, (word, _, argument) = self.oven, line.decode().strip().partition(" ")
        reply = {
            "NAME?": oven.model,
            "TEMP?": f"T={oven.temperature} C",
            "SET?": str(oven.setpoint),
            "HEAT?": "ON" if oven.heating else "OFF",
            "DOOR?": oven.door.upper(),
        }.get(word, "OK")
        if word == "SET":
            oven.set("setpoint", float(argument))
        elif word == "HEAT":
            oven.set("heating", argument == "ON")
        elif word == "PURGE" and not oven.purge(float(argument)):
            reply = "ERR 7"
        return f"{reply}\r\n".encode()


class ScpiOven(BaseDevice):
    def handle_message(self, line):
        oven, (word, _, argument) = self.oven, line.decode().strip().partition(" ")
        if word == "SOUR:TEMP":
            oven.set("setpoint", float(argument))
        elif word == "OUTP":
            oven.set("heating", argument == "1")
        elif word == "GAS:PURG" and not oven.purge(float(argument)):
            self.errors.append('-222,"Data out of range"')
        elif word == "TRAC:DATA?":
            return b"#6%06d%s\n" % (len(TRACE), TRACE)
        elif word == "SYST:ERR?":
            return (self.errors.pop(0) if self.errors else '+0,"No error"').encode() + b"\n"
        answers = {
            "*IDN?": oven.model,
            "*OPC?": 1,
            "MEAS:TEMP?": f"{oven.temperature:+E}",
            "SOUR:TEMP?": oven.setpoint,
            "OUTP?": int(oven.heating),
            "SYST:DOOR?": int(oven.door == "shut"),
        }
        return f"{answers[word]}\n".encode() if word in answers else None


def serve_text(kind, oven):
    device, port = kind("oven"), free_port()
    # An error from before the bench's time must not be blamed on its first command.
    device.oven, device.errors = oven, ['-113,"Undefined header"']
    url = f"127.0.0.1:{port}"
    return in_background(
        lambda: TCPServer("oven", device.get_protocol, url=url).serve_forever(), port
    )


def modbus_unit(unit, oven):
    def low_first(number):
        return list(struct.unpack("<HH", struct.pack("<f", number)))

    async def access(function, _start, address, _count, registers, written):
        if written and function in (5, 15):
            oven.set("heating", written[0])
        elif written and function in (6, 16) and address == 0:
            oven.set("setpoint", written[0] / 10)
        elif written and function == 16 and address == 2:
            volume = struct.unpack("<f", struct.pack("<HH", *written))[0]
            return None if oven.purge(volume) else ExcCodes.ILLEGAL_VALUE
        elif function == 1:
            registers[0] = 0xFFFF * oven.heating
        elif function == 2:
            registers[0] = 0xFFFF * (oven.door == "shut")
        elif function == 3:
            registers[0] = round(oven.setpoint * 10)
        elif function == 4:
            registers[0:2] = low_first(oven.temperature)
            registers[9] = 4711 if oven.model == MODEL else 815
        return None

    bits = [[SimData(0, count=32, values=False, datatype=DataType.BITS)] for _ in "cd"]
    words = [[SimData(0, count=16, values=0, datatype=DataType.REGISTERS)] for _ in "hi"]
    return SimDevice(unit, (*bits, *words), action=access)


def serve_modbus(*ovens, rtu=False):
    port = free_port()

    async def serve():
        await ModbusTcpServer(
            [modbus_unit(unit, oven) for unit, oven in enumerate(ovens, 1)],
            framer=FramerType.RTU if rtu else FramerType.SOCKET,
            address=("127.0.0.1", port),
            ignore_missing_devices=True,
        ).serve_forever()

    return in_background(lambda: asyncio.run(serve()), port)


def serve_http(oven, authorization=None, tls=None, tells_length=False):
    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            status, reply = 200, None
            if self.headers["Authorization"] != authorization:
                status, reply = 401, {"refused": self.headers["Authorization"]}
            elif self.path == "/purge":
                status, reply = (
                    200 if oven.purge(body["volume"]) else 422,
                    {"purged": body["volume"]},
                )
            else:
                for field, value in body.items():
                    oven.set(field, value)
            reply = json.dumps(reply or oven.state()).encode()
            with contextlib.suppress(OSError):
                self.send_response(status)
                if tells_length:
                    self.send_header("Content-Length", len(reply))
                self.end_headers()
                self.wfile.write(reply)

        do_GET = do_PATCH = do_POST = answer

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", free_port()), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    return in_background(server.serve_forever, server.server_port)


def join_broker(oven, port, login=None):
    client, subscribed = paho.Client(paho.CallbackAPIVersion.VERSION2), threading.Event()

    def on_message(_client, _data, message):
        what = message.topic.removeprefix("lab/oven/")
        if what == "get" and not oven.is_mute:
            client.publish("lab/oven/state", json.dumps(oven.state()))
        elif what.startswith("set/"):
            oven.set(what.removeprefix("set/"), json.loads(message.payload))
        elif what == "announce/setpoint":
            oven.set("setpoint", json.loads(message.payload))
            client.publish("lab/oven/state", json.dumps(oven.state()))
            client.publish("lab/oven/ack", "done")
        elif what == "purge":
            asked = json.loads(message.payload)
            client.publish("lab/oven/ack", "done 01EARLIER")
            if oven.purge(asked["volume"]):
                client.publish("lab/oven/ack", f"done {asked['id']}")

    client.on_message, client.on_subscribe = on_message, lambda *_: subscribed.set()
    if login:
        client.username_pw_set(*login)
    client.connect("127.0.0.1", port)
    client.subscribe("lab/oven/#")
    client.loop_start()
    assert subscribed.wait(60)
    return client


def serve_opcua(oven, secure=None):
    """`secure` is a coroutine function that is given the server before it starts."""
    ua, port, server = asyncua.ua, free_port(), asyncua.Server()
    nodes = {
        "Model": ("model", ua.VariantType.String),
        "Temperature": ("temperature", ua.VariantType.Float),
        "Setpoint": ("setpoint", ua.VariantType.Double),
        "Heating": ("heating", ua.VariantType.Boolean),
        "DoorShut": ("door", ua.VariantType.Boolean),
    }

    def reader(field, kind):
        def read(*_):
            value = oven.door == "shut" if field == "door" else getattr(oven, field)
            return ua.DataValue(ua.Variant(value, kind))

        return read

    def on_write(event, _dispatcher):
        for write in event.request_params.NodesToWrite:
            if event.is_external:
                field, _ = nodes[write.NodeId.Identifier.removeprefix("Oven.")]
                oven.set(field, write.Value.Value.Value)
                server.set_attribute_value_callback(write.NodeId, readers[field])

    async def purge(_object, volume):
        return [volume] if oven.purge(volume.Value) else ua.StatusCode(ua.StatusCodes.BadOutOfRange)

    readers = {field: reader(field, kind) for field, kind in nodes.values()}

    async def serve():
        await server.init()
        server.set_endpoint(f"opc.tcp://127.0.0.1:{port}")
        server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        await server.register_namespace("urn:oven")
        parent = await server.nodes.objects.add_object("ns=2;s=Oven", "2:Oven")
        for name, (field, _) in nodes.items():
            node = await parent.add_variable(f"ns=2;s=Oven.{name}", name, readers[field]().Value)
            await node.set_writable()
            server.set_attribute_value_callback(node.nodeid, readers[field])
        double = [ua.VariantType.Double]
        await parent.add_method("ns=2;s=Oven.Purge", "2:Purge", purge, double, double)
        server.subscribe_server_callback(asyncua.common.callback.CallbackType.PostWrite, on_write)
        if secure:
            await secure(server)
        async with server:
            await asyncio.Event().wait()

    return in_background(lambda: asyncio.run(serve()), port)
