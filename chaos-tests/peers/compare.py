"""One call from one Python process to Labfabric, openmhp and labwire, each through its own client."""

import asyncio
import contextlib
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import labfabric
from facility import facility
from labwire.core.capabilities import IdentityInfo
from labwire.core.client import LabwireClient
from labwire.core.server import CommandContext, Instrument, InstrumentServer, command
from labwire.core.signing import SigningKey
from openmhp.client import HttpDevice
from openmhp.devices.sim_thermocycler import SimThermocycler
from openmhp.transport import serve_http

ROUNDS, CALLS = 5, 500
HOST = "127.0.0.1"

Call = Callable[[int], Awaitable[object]]


class Register(Instrument):
    identity = IdentityInfo(manufacturer="m", model="r", serial_number="1", firmware_version="1")

    @command(units={"value": "1"})
    async def store(self, ctx: CommandContext, value: int) -> None:
        """Holds a value."""
        self.value = value


def serve_openmhp(port: int, folder: Path) -> None:
    # Without it, openmhp would announce itself on the network.
    sys.modules["zeroconf"] = None  # type: ignore[assignment]
    os.environ["HOME"] = str(folder)
    serve_http(SimThermocycler(), HOST, port)


def serve_labwire(port: int, folder: Path) -> None:
    async def serve() -> None:
        server = InstrumentServer(
            Register(), manifest_dir=folder, signing_key=SigningKey.generate()
        )
        async with server.serve_websocket(HOST, port):
            await asyncio.Future()

    asyncio.run(serve())


@contextlib.contextmanager
def serving(serve: Callable[[int, Path], None], folder: Path) -> Iterator[int]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(port, folder))
    process.start()
    try:
        for _ in range(300):
            with socket.socket() as probe:
                if probe.connect_ex((HOST, port)) == 0:
                    break
            time.sleep(0.1)
        yield port
    finally:
        process.kill()


async def median_ms(call: Call) -> float:
    times = []
    for number in range(CALLS):
        began = time.perf_counter()
        await call(number)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


async def compare(folder: Path) -> None:
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(facility(folder / "lab"))
        session = stack.enter_context(
            stack.enter_context(labfabric.connect()).session("b1/register")
        )
        cycler = HttpDevice(f"http://{HOST}:{stack.enter_context(serving(serve_openmhp, folder))}")
        address = f"ws://{HOST}:{stack.enter_context(serving(serve_labwire, folder))}"
        client = await stack.enter_async_context(await LabwireClient.connect(address))

        async def to_labfabric(number: int) -> object:
            return session["register"].write({"value": number})

        async def to_openmhp(number: int) -> object:
            return cycler.write("lid_heater", number % 2 == 0)

        async def to_labwire(number: int) -> object:
            return await (await client.submit("store", {"value": number})).result()

        calls: dict[str, Call] = {
            "Labfabric": to_labfabric,
            "openmhp": to_openmhp,
            "labwire": to_labwire,
        }
        rounds = [{name: await median_ms(it) for name, it in calls.items()} for _ in range(ROUNDS)]
    for name in calls:
        times = [it[name] for it in rounds]
        print(f"{name}: {statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})")
    ratios = [it["Labfabric"] / it["labwire"] for it in rounds]
    print(f"To labwire: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="target") as scratch:
        asyncio.run(compare(Path(scratch).resolve()))
