"""Bluesky's own `scan`, with a supply on one bench of `labfabric up` and a probe on another.

    pip install bluesky
    labfabric run --token-file lab/agent.token examples/bluesky/bluesky_scan.py

The supply ramps from point to point within its slew limit. If the scan fails, is aborted or is
killed, the bench switches it off.
"""

# Bluesky need not be installed where the SDK's types are checked.
# mypy: disable-error-code="import-not-found"
import labfabric
from bluesky import RunEngine
from bluesky.callbacks import LiveTable
from bluesky.plans import scan
from labfabric.bluesky import Detector, Motor


def main() -> None:
    with (
        labfabric.connect() as lab,
        lab.session("b1/psu", "b2/thermo", labels={"scan": "example"}) as session,
        session.lease(reason="a Bluesky scan"),
    ):
        supply = session["psu"]
        voltage = Motor(supply, "voltage", name="voltage")
        probe = Detector(session["thermo"], call="temperature", name="probe")

        voltage.set(0).wait()
        supply.write({"enabled": True})
        RunEngine()(scan([probe], voltage, 0, 5, 3), LiveTable(["voltage", "probe_temperature"]))
        supply.write({"enabled": False})


if __name__ == "__main__":
    main()
