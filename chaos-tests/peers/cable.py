"""One verified write to an oven on a line of 9,600 baud: through Labfabric, and from PyMeasure.

Both check the lid, set the setpoint and read it back. Labfabric has its default settings, so its
bench also samples the oven for its history, and watches the lid.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import tty
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import labfabric
from facility import facility
from pymeasure.adapters import SerialAdapter
from pymeasure.instruments import Instrument

ROUNDS, WRITES = 5, 200
#: A start bit, eight of data and a stop bit.
BYTE_S = 10 / 9600
PROFILE = Path(__file__).with_name("oven.toml")


def serve_oven(port: int, lines: Synchronized) -> None:
    """Hears each line, and is heard, when its last byte would have crossed the cable."""
    state = {b"*IDN": b"ACME,OVEN", b"LID": b"1", b"TEMP": b"21.5", b"SET": b"20.0", b"HEAT": b"0"}
    pending, heard_at = b"", 0.0
    while data := os.read(port, 4096):
        heard_at = max(heard_at, time.monotonic())
        *whole, pending = (pending + data).split(b"\n")
        for line in whole:
            lines.value += 1
            heard_at += (len(line) + 1) * BYTE_S
            if line.endswith(b"?"):
                reply = state[line[:-1]] + b"\n"
                time.sleep(max(heard_at + len(reply) * BYTE_S - time.monotonic(), 0))
                os.write(port, reply)
            else:
                name, _, state_text = line.partition(b" ")
                state[name] = state_text


@contextlib.contextmanager
def oven() -> Iterator[tuple[str, Synchronized]]:
    """Gives its serial port, and the count of the lines that it has heard."""
    near, far = os.openpty()
    tty.setraw(far)
    forking = multiprocessing.get_context("fork")
    lines = forking.Value("q", 0)
    process = forking.Process(target=serve_oven, args=(near, lines))
    process.start()
    try:
        yield os.ttyname(far), lines
    finally:
        process.kill()


class Oven(Instrument):
    lid = Instrument.measurement("LID?", "Get 1 if the lid is closed.")
    setpoint = Instrument.control("SET?", "SET %.1f", "Control the setpoint in degrees Celsius.")

    def write_verified(self, setpoint: float) -> None:
        if self.lid != 1:
            raise RuntimeError("the lid is open")
        self.setpoint = setpoint
        if abs(self.setpoint - setpoint) > 0.01:
            raise RuntimeError("the setpoint was not taken")


def one_round(write: Callable[[float], object], lines: Synchronized) -> tuple[float, float, float]:
    """The median and the mean in milliseconds, and the lines for each write."""
    times, lines_before = [], lines.value
    for number in range(WRITES):
        began = time.perf_counter()
        write(30 + number % 50)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times), statistics.mean(times), (lines.value - lines_before) / WRITES


def spread(figures: list[float]) -> str:
    return f"{statistics.median(figures):.2f} ({min(figures):.2f} to {max(figures):.2f})"


def compare(folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        (our_port, our_lines), (their_port, their_lines) = (
            stack.enter_context(oven()) for _ in range(2)
        )
        stack.enter_context(facility(folder, "--attach", f"{PROFILE}=serial://{our_port}"))
        client = stack.enter_context(labfabric.connect())
        ours = stack.enter_context(client.session("b1/oven"))["oven"]
        adapter = SerialAdapter(their_port, read_termination="\n", write_termination="\n")
        theirs = Oven(adapter, "oven", includeSCPI=False)

        def write_verified(setpoint: float) -> None:
            receipt = ours.write({"setpoint": setpoint})
            assert receipt.raw["x-vendor"]["fabric"]["verification"] == "verified"

        # While its heater is on, the bench also asks whether that has tripped.
        for heating in (False, True):
            ours.write({"heating": heating})
            rounds = [
                (
                    one_round(write_verified, our_lines),
                    one_round(theirs.write_verified, their_lines),
                )
                for _ in range(ROUNDS)
            ]
            print(f"With the heater {'on' if heating else 'off'}:")
            for at, measure in enumerate(["Median, ms", "Mean, ms", "Lines for a write"]):
                own, other = ([it[side][at] for it in rounds] for side in range(2))
                ratio = spread([a / b for a, b in zip(own, other, strict=True)])
                print(f"  {measure}: {spread(own)}; PyMeasure {spread(other)}; ratio {ratio}")
        ours.safe()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="target") as scratch:
        compare(Path(scratch).resolve() / "lab")
