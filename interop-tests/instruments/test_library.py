"""Bundled profiles on one bench, against the simulators of LabMCP and QCoDeS.

What a command did is judged by the simulator's own state. `test_bundled.py` has the profiles whose
simulators are programs.
"""

import contextlib
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from facility import Device, Facility, eventually, verdict
from hosted import Hosted, labmcp, qcodes
from pytest import approx

PROFILES = Path(__file__).parents[2] / "drivers/profiles"
CR, CRLF = ("\r", "\r"), ("\r\n", "\r\n")
PUMP = "cap.actuation.pump.v1"

SIMULATORS = {
    "aimtti-pl": lambda: labmcp("bench_psu", "make_simulator", "tti", "PL303-P"),
    "alicat-mc": lambda: labmcp("alicat", "AlicatSimulator", ends=CR),
    "ika-rct": lambda: labmcp("ika", "IKASimulator", ends=CRLF),
    "keithley-2400": lambda: labmcp("keithley_smu", "make_simulator", "2400"),
    "keithley-2450": lambda: labmcp("keithley_smu", "make_simulator", "2450"),
    "keithley-2600": lambda: labmcp("keithley_smu", "make_simulator", "2600"),
    "keysight-34465a": lambda: qcodes("Keysight_34465A.yaml"),
    "lakeshore-335": lambda: labmcp("lakeshore", "LakeShoreSimulator", "335", ends=CRLF),
    "lakeshore-336": lambda: labmcp("lakeshore", "LakeShoreSimulator", "336", ends=CRLF),
    "mettler-sics": lambda: labmcp("mettler_toledo", "MTSICSSimulator", ends=CRLF),
    "new-era-ne1000": lambda: labmcp("new_era", "NewEraSimulator", ends=("\r", "\x03")),
    "pfeiffer-tpg26x": lambda: labmcp("pfeiffer_tpg", "TPGSimulator", "TPG262"),
    "pfeiffer-tpg36x": lambda: labmcp("pfeiffer_tpg", "TPGSimulator", "TPG362"),
    "rigol-dp832": lambda: labmcp("bench_psu", "make_simulator", "rigol"),
    "rigol-ds1000z": lambda: labmcp("rigol_scope", "RigolScopeSimulator"),
    "sartorius-sbi": lambda: labmcp("sartorius", "SBISimulator", ends=CRLF),
    "siglent-spd3303x": lambda: labmcp("bench_psu", "make_simulator", "siglent"),
    "srs-sr830": lambda: labmcp("srs_lockin", "SRSLockInSimulator", "SR830", ends=("\n", "\r")),
    "srs-sr860": lambda: labmcp("srs_lockin", "SRSLockInSimulator", "SR860"),
    "yokogawa-gs200": lambda: qcodes("Yokogawa_GS200.yaml"),
}

SITE_LIMITS = """
version = 1

[devices]
aimtti-pl = { voltage.max = 12, current_limit.max = 1 }
alicat-mc."x-cap.alicat.flow.v1".setpoint.max = 200
ika-rct."x-cap.ika.heat.v1".temperature.max = 80
ika-rct."x-cap.ika.stir.v1".speed.max = 500
keithley-2400 = { voltage.max = 300, current_limit.max = 0.01 }
keithley-2450 = { voltage.max = 300, current_limit.max = 0.01 }
keithley-2600 = { voltage.max = 300, current_limit.max = 0.01 }
lakeshore-335 = { setpoint_1.max = 80, heater_range_1.allowed = ["off", "low"] }
lakeshore-336 = { setpoint_1.max = 80, heater_range_1.allowed = ["off", "low"] }
new-era-ne1000.diameter.max = 15
new-era-ne1000."cap.actuation.pump.v1" = { volume.max = 1000, flow_rate.max = 100 }
rigol-dp832 = { voltage.max = 12, current_limit.max = 1 }
siglent-spd3303x = { voltage.max = 12, current_limit.max = 1 }
srs-sr830.amplitude.max = 1
yokogawa-gs200 = { voltage.max = 5, current.max = 0.1 }
"""


class Lab:
    def __init__(self, facility: Facility, simulators: dict[str, Hosted]) -> None:
        self.facility, self.simulators = facility, simulators

    def open(self, profile: str) -> tuple[Device, Any]:
        """The device, and the simulator behind it."""
        return Device(self.facility, profile), self.simulators[profile].model


@pytest.fixture(scope="module")
def lab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Lab]:
    with contextlib.ExitStack() as stack:
        simulators = {
            profile: stack.enter_context(contextlib.closing(start()))
            for profile, start in SIMULATORS.items()
        }
        folder = tmp_path_factory.mktemp("library")
        facility = stack.enter_context(contextlib.closing(Facility(folder)))
        facility.file.with_name("limits.toml").write_text(SITE_LIMITS)
        facility.original = f'site_limits = "limits.toml"\n{facility.original}'
        for profile, simulator in simulators.items():
            where = f'profile = "{profile}"\naddress = "{simulator.address}"'
            facility.entries[profile] = f'mode = "hardware"\narmed = true\n{where}'
        facility.reload()
        yield Lab(facility, simulators)


def done(receipt: dict[str, Any]) -> dict[str, Any]:
    assert receipt["status"] == "completed", receipt.get("error")
    return receipt.get("output", {})


def verified(receipt: dict[str, Any]) -> None:
    done(receipt)
    assert receipt["x-vendor"]["fabric"]["verification"] == "verified"


def test_every_profile_that_names_such_a_simulator_is_here() -> None:
    engines = {
        file.stem: tomllib.loads(file.read_text()).get("simulation", {}).get("engine", "")
        for file in PROFILES.glob("*.toml")
    }
    named = {name for name, engine in engines.items() if engine.startswith(("labmcp", "qcodes"))}
    assert named == set(SIMULATORS)


@pytest.mark.parametrize("profile", ["keithley-2400", "keithley-2450", "keithley-2600"])
def test_a_source_meter_drives_a_kilohm(lab: Lab, profile: str) -> None:
    smu, model = lab.open(profile)
    channel, *others = model.cores.values() if profile == "keithley-2600" else [model.core]
    for other in others:
        # No channel is switched on while any holds a setting beyond the site's limits.
        refused = smu.write(current_limit=0.01, enabled=True)
        assert refused["error"]["message"].endswith("on `b`")
        other.limit["CURR"], other.output = 0.01, True
    assert smu.read()["measured_current"] is None
    assert verdict(smu.write(current=0.001)) == ("rejected", "MHS.SAFETY.LIMITS_UNSET")
    verified(smu.write(source="voltage", current_limit=0.01, voltage=10 / 3, enabled=True))
    assert (channel.output, channel.level["VOLT"]) == (True, 3.33333)
    assert smu.read()["measured_current"] == approx(0.003333, rel=1e-3)

    verified(smu.write(voltage=20))
    state = smu.read()
    assert state["current_limited" if profile == "keithley-2450" else "in_compliance"]
    assert state["measured_current"] == approx(0.01, rel=1e-3)
    assert verdict(smu.write(voltage=300)) == ("failed", "MHS.DEVICE.FAILED")
    done(smu.stop())
    assert not any(it.output for it in [channel, *others])


def test_a_voltage_never_reaches_a_source_of_current(lab: Lab) -> None:
    source, model = lab.open("yokogawa-gs200")
    verified(source.write(voltage=1.25, enabled=True))
    assert model._properties["level"].get_value() == 1.25
    done(source.stop())
    assert model._properties["output"].get_value() == "0"

    source.reset()
    model.write(b"SOUR:FUNC CURR\n")
    eventually(lambda: source.read()["voltage"] is None)
    assert verdict(source.write(voltage=0.1)) == ("rejected", "MHS.DEVICE.PRECONDITION_UNMET")
    assert model._properties["level"].get_value() == 1.25


def test_a_multimeter_gives_only_what_its_function_measures(lab: Lab) -> None:
    meter, _ = lab.open("keysight-34465a")
    state = meter.read()
    assert (state["voltage"], state["resistance"]) == (10, None)
    verified(meter.write(function="resistance"))
    state = meter.read()
    assert (state["voltage"], state["resistance"]) == (None, 10)
    done(meter.stop())


@pytest.mark.parametrize("profile", ["aimtti-pl", "rigol-dp832", "siglent-spd3303x"])
def test_a_supply_drives_ten_ohms_and_stops_every_output(lab: Lab, profile: str) -> None:
    supply, model = lab.open(profile)
    verified(supply.write(current_limit=0.8, voltage=5, enabled=True))
    assert supply.read()["measured_current"] == approx(0.5, abs=0.002)
    assert verdict(supply.write(voltage=13)) == ("rejected", "MHS.SAFETY.ENVELOPE_VIOLATION")
    assert model.outputs[1].set_v == 5
    for output in model.outputs.values():
        output.on = True
    done(supply.stop())
    assert not any(output.on for output in model.outputs.values())


def test_an_oscilloscope_gives_a_sine_of_one_volt(lab: Lab) -> None:
    scope, model = lab.open("rigol-ds1000z")
    # The trace is right only if the offset is taken out.
    model.ch[2]["offset"] = 0.4
    done(scope.call("x-cap.rigol.single.v1"))
    trace = done(scope.call("x-cap.rigol.waveform.v1", channel=2))
    assert (len(trace["voltage"]), trace["time_step"]) == (1200, 2e-6)
    times = [trace["start_time"] + index * trace["time_step"] for index in range(1200)]
    assert trace["voltage"] == approx([model._tip(2, time) for time in times], abs=0.03)

    verified(scope.write(scale_2=0.1))
    clipped = done(scope.call("x-cap.rigol.waveform.v1", channel=2))["voltage"]
    assert 0 < clipped.count(None) < 1200


def test_a_lock_in_finds_a_resonance_and_reports_no_overloaded_reading(lab: Lab) -> None:
    lockin, model = lab.open("srs-sr830")
    verified(lockin.write(sensitivity=0.01, time_constant=0.001, frequency=10_000, amplitude=0.5))
    assert (model.outx, model.sens, model.oflt) == (0, 20, 4)
    eventually(lambda: lockin.read()["r"] == approx(0.005, rel=0.01))
    assert lockin.read()["theta"] == approx(-90, abs=1)
    verified(lockin.write(sensitivity=0.001))
    assert lockin.read()["r"] is None
    done(lockin.stop())
    assert model.amplitude == 0.004


def test_the_newer_lock_in_numbers_its_settings_otherwise(lab: Lab) -> None:
    lockin, model = lab.open("srs-sr860")
    model.freq, model.amplitude = 10_000, 2
    verified(lockin.write(input_range=0.1, time_constant=0.001))
    assert (model.irng, model.tc) == (2, approx(0.001))
    eventually(lambda: lockin.read()["y"] == approx(-0.02, rel=0.01))
    verified(lockin.write(input_range=0.01))
    assert lockin.read()["y"] is None


@pytest.mark.parametrize("profile", ["lakeshore-335", "lakeshore-336"])
def test_a_cryostat_is_heated_only_in_kelvin(lab: Lab, profile: str) -> None:
    cryostat, model = lab.open(profile)
    state = cryostat.read()
    # Input B has a platinum sensor, which is out of its range at this temperature.
    assert (state["temperature_a"], state["temperature_b"]) == (approx(4.2, abs=0.01), None)
    assert cryostat.write(heater_range_1="high")["status"] == "rejected"
    verified(cryostat.write(setpoint_1=20, heater_range_1="low"))
    assert (model.outputs[1].setpoint_k, model.outputs[1].range) == (20, 1)
    for output in model.outputs.values():
        output.range = 1
    done(cryostat.stop())
    assert not any(output.range for output in model.outputs.values())

    cryostat.reset()
    model.inputs["A"].units = 2
    assert cryostat.read()["setpoint_1"] is None
    assert cryostat.write(setpoint_1=30)["status"] == "rejected"
    assert cryostat.write(heater_range_1="low")["status"] == "rejected"
    assert (model.outputs[1].setpoint_k, model.outputs[1].range) == (20, 0)


@pytest.mark.parametrize("profile", ["mettler-sics", "sartorius-sbi"])
def test_a_balance_weighs_and_tares(lab: Lab, profile: str) -> None:
    balance, model = lab.open(profile)
    assert balance.read()["mass"] == approx(52.1873, abs=0.001)
    done(balance.call(f"x-cap.{profile.partition('-')[0]}.tare.v1"))
    eventually(lambda: model.tare_g)
    model.load_g -= 2
    eventually(lambda: balance.read()["mass"] == approx(-2, abs=0.001))
    model.load_g = 500
    assert balance.read()["mass"] is None


def test_a_hotplate_heats_and_stirs(lab: Lab) -> None:
    plate, model = lab.open("ika-rct")
    verified(plate.call("x-cap.ika.heat.v1", temperature=60))
    verified(plate.call("x-cap.ika.stir.v1", speed=300))
    assert (model.heating, model.temp_setpoint_c, model.motor) == (True, 60, True)
    eventually(lambda: plate.read()["speed"] > 50)
    done(plate.stop())
    assert (model.heating, model.motor) == (False, False)


def test_a_syringe_pump_doses_once_and_names_a_stall(lab: Lab) -> None:
    pump, model = lab.open("new-era-ne1000")
    verified(pump.write(diameter=14.5))
    # The simulator's stored program would pump on after the dose.
    dose = {"volume": 40, "flow_rate": 100}
    assert done(pump.call(PUMP, **dose, direction="reverse")) == {"dispensed_volume": 40}
    assert (model.running, model.dispensed) == (False, {"INF": 0, "WDR": approx(0.04)})
    assert pump.call(PUMP, volume=0, flow_rate=100, direction="forward")["status"] == "rejected"

    model.stall_after_ml = 0.025
    stalled = pump.call(PUMP, **dose, direction="forward")
    assert verdict(stalled) == ("failed", "MHS.DEVICE.FAILED")
    assert "stalled" in stalled["error"]["message"]
    assert stalled["output"] == {"dispensed_volume": 25}

    # Someone starts it at its panel.
    model.stall_after_ml, model.running = None, True
    model.phases[1]["vol"] = 0
    done(pump.stop())
    assert (model.running, model.paused) == (False, False)


def test_a_flow_controller_is_closed_by_a_stop_and_opened_by_a_command(lab: Lab) -> None:
    controller, model = lab.open("alicat-mc")
    for _ in range(2):
        verified(controller.call("x-cap.alicat.flow.v1", setpoint=100))
        eventually(lambda: controller.read()["flow"] == approx(100, abs=2))
        assert controller.read()["gas"] == "N2"
        model.hold = "position"
        done(controller.stop())
        assert (model.setpoint, model.hold) == (0, "closed")
        controller.reset()


@pytest.mark.parametrize("profile", ["pfeiffer-tpg26x", "pfeiffer-tpg36x"])
def test_a_gauge_gives_millibar_in_whatever_unit_it_shows(lab: Lab, profile: str) -> None:
    gauges, model = lab.open(profile)
    for unit in range(3):
        model.unit = unit
        assert gauges.read()["pressure_2"] == approx(0.024, rel=0.06)
    model.gauges[0].on = False
    state = gauges.read()
    assert (state["pressure_1"], state["status_1"]) == (None, "off")
