"""A small experiment on the three benches of `labfabric up`.

    labfabric run --token-file lab/agent.token examples/experiment/experiment.py

It waits to switch the laser on until an operator runs `labfabric approvals approve ID`.
If it fails or is killed, the benches switch off whatever it had on.
"""

import labfabric

DEVICES = ["b1/stage", "b2/psu", "b3/pump", "b1/laser", "b3/thermo"]


def main() -> None:
    with (
        labfabric.connect() as lab,
        lab.session(*DEVICES, labels={"sample": "A7"}) as session,
        session.lease(reason="the example experiment"),
    ):
        stage, psu, pump, laser, thermo = (session[name] for name in DEVICES)

        stage.call("home")
        print(f"The stage is at {stage.read()['position']} mm.")

        psu.write({"voltage": 1.5, "enabled": True})
        print(f"The supply gives {psu.read()['voltage']} V.")

        dose = pump.call("pump", {"volume": 100, "flow_rate": 200, "direction": "forward"})
        print(f"The pump gave {dose.output['dispensed_volume']} uL.")

        light = laser.call("set_power", {"power": 5}, ask=True)
        print(f"The laser is on, approved by {light.raw['approvals'][0]['principal']}.")

        measured = thermo.call("temperature")
        print(f"The sample is at {measured.output['temperature']} Cel.")

        # A script that ends well leaves its outputs as they are. Switching off needs no approval.
        laser.safe()
        psu.write({"enabled": False})


if __name__ == "__main__":
    main()
