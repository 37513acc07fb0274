"""A Gymnasium environment and a MuJoCo arm, from `labfabric wrap` to a facility."""

import json
import os
import re
import sys
import tomllib
from pathlib import Path

import gymnasium
import pytest
from facility import SDK, Device, eventually, labfabric, succeed, verdict

COMPLETED, PAST_A_LIMIT = ("completed", None), ("rejected", "MHS.SAFETY.ENVELOPE_VIOLATION")
RESET, STEP = "cap.world.reset.v1", "cap.world.step.v1"
ARM = Path(__file__).with_name("arm.xml")
PYTHON = os.environ | {"LABFABRIC_PYTHON": sys.executable, "PYTHONPATH": str(SDK)}

OWN_ENVIRONMENTS = """
import os

import gymnasium
from gymnasium import spaces


class Tank(gymnasium.Env):
    '''It keeps its level where no snapshot finds it.'''

    action_space = spaces.Dict(valve=spaces.Box(0, 0.4, ()), pump=spaces.Discrete(3, start=-1))
    observation_space = spaces.Dict(level=spaces.Box(0, 1000, ()), note=spaces.Text(9))

    def __init__(self, leaks=False):
        self.leaks = leaks

    def reset(self, seed=None, options=None):
        self.held = {"level": 0}
        return self.held | {"note": "empty"}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        leak = int.from_bytes(os.urandom(2)) * self.leaks
        self.held["level"] += float(action["valve"]) * 10 + action["pump"] - leak
        return self.held | {"note": "wet"}, 0, False, False, {}


gymnasium.register("Tank-v0", Tank)
"""


def wrap(folder, *arguments):
    succeed("wrap", *arguments, "--out", folder, "--name", "world", env=PYTHON, cwd=folder)
    return tomllib.loads((folder / "world.toml").read_text())


def add(facility, name, folder, mode="simulated"):
    if not (folder / "key").exists():
        succeed("keygen", folder / "key")
    signed_by = succeed("adapter", "sign", folder / "world.toml", "--key", folder / "key")
    facility.entries[name] = f'mode = "{mode}"\nprofile = "{folder}/world.toml"\n{signed_by}'
    facility.reload()
    device = Device(facility, name)
    # A step has 5 s, and on a busy machine the engine takes longer than that to start.
    eventually(device.try_to_read, 120)
    return device


def completed(receipt):
    assert verdict(receipt) == COMPLETED, receipt
    return receipt


def check_snapshots(world, **action):
    snapshot, then = world.rpc("mhs.snapshot"), world.read()
    ahead = completed(world.call(STEP, ticks=5, action=action))
    assert ahead["output"]["state_hash"] == ahead["state_hash_after"] != snapshot["state_hash"]
    completed(world.call(RESET, seed=99))
    completed(world.act("mhs.restore", snapshot=snapshot))
    assert world.read() == then
    assert completed(world.call(STEP, ticks=5, action=action))["output"] == ahead["output"]


def test_a_gymnasium_environment(facility, name, tmp_path):
    wrap(tmp_path, "gymnasium", "Pendulum-v1", "--arg", "max_episode_steps=20")
    with pytest.raises(AssertionError, match="is of a simulator"):
        add(facility, name, tmp_path, mode="hardware")
    world = add(facility, name, tmp_path)
    fidelity = facility.rpc("mhs.devices.get", device_id=world.id)["fidelity"]
    claims = fidelity["determinism"]["kind"], fidelity["timestep_ms"], fidelity["snapshot_restore"]
    assert claims == ("seeded", 50, True)

    # The judge is the same environment, in this process.
    own = gymnasium.make("Pendulum-v1")
    reset = completed(world.call(RESET, seed=7))
    assert reset["seed"] == 7
    assert reset["output"]["observation"]["observation"] == own.reset(seed=7)[0].tolist()
    completed(world.write(action=1.5))
    steps = [own.step(own.action_space.high * 0.75) for _ in range(3)]
    output = completed(world.call(STEP, ticks=3))["output"]
    assert output["observation"]["observation"] == steps[-1][0].tolist()
    assert output["reward"] == sum(step[1] for step in steps)
    assert (output["tick"], output["observation"]["elapsed_ms"]) == (3, 150)
    assert world.read()["observation"] == pytest.approx(steps[-1][0])

    assert verdict(world.write(action=2.1)) == PAST_A_LIMIT
    assert verdict(world.call(STEP, action={"action": -2.1})) == PAST_A_LIMIT
    check_snapshots(world, action=-2)

    output = completed(world.call(STEP, ticks=100))["output"]
    assert (output["truncated"], output["tick"], output["observation"]["ticks"]) == (True, 20, 12)
    assert "the episode is over" in world.call(STEP)["error"]["message"]
    assert completed(world.call(RESET))["seed"] == 0

    completed(world.stop())
    assert verdict(world.call(STEP)) == ("rejected", "MHS.SAFETY.ESTOP_ENGAGED")
    assert world.read()["tick"] == 0
    world.reset()
    assert completed(world.call(STEP))["output"]["tick"] == 1

    # The bench's limit becomes narrower than the engine's range.
    completed(world.write(action=1.5))
    snapshot, profile = world.rpc("mhs.snapshot"), tmp_path / "world.toml"
    profile.write_text(profile.read_text().replace("max = 2.0", "max = 1.0"))
    world = add(facility, name, tmp_path)
    snapshot["instance_id"] = world.rpc("mhs.snapshot")["instance_id"]
    assert verdict(world.act("mhs.restore", snapshot=snapshot)) == PAST_A_LIMIT
    assert world.read()["action"] == 0


def test_a_lab_s_own_environment_claims_only_what_it_shows(facility, name, tmp_path):
    (tmp_path / "tanks.py").write_text(OWN_ENVIRONMENTS)
    leaking = wrap(tmp_path, "gymnasium", "tanks:Tank-v0", "--arg", "leaks=true")
    assert leaking["simulation"]["world"]["determinism"]["kind"] == "none"

    simulation = wrap(tmp_path, "gymnasium", "tanks:Tank-v0")["simulation"]
    assert simulation["world"]["determinism"]["kind"] == "seeded"
    assert any("observation_note" in gap for gap in simulation["gaps"])
    world = add(facility, name, tmp_path)
    completed(world.call(STEP, action={"action_valve": 0.4, "action_pump": -1}))
    assert world.read()["observation_level"] == pytest.approx(3)
    assert verdict(world.write(action_pump=2)) == PAST_A_LIMIT
    with pytest.raises(Exception, match="takes no snapshots"):
        world.rpc("mhs.snapshot")


def test_a_mujoco_arm(facility, name, tmp_path):
    wrap(tmp_path, "mujoco", ARM, "--arg", "noise=0.01")
    arm = add(facility, name, tmp_path)
    starts = [completed(arm.call(RESET, seed=seed))["output"]["observation"] for seed in (1, 2, 1)]
    assert starts[0] == starts[2] != starts[1]

    # The actuator would take 3 rad, and the joint ends at 1.5.
    assert verdict(arm.write(shoulder=1.51)) == PAST_A_LIMIT
    assert verdict(arm.call(STEP, action={"elbow_motor": 1.1})) == PAST_A_LIMIT
    completed(arm.write(shoulder=1.2))
    completed(arm.call(STEP, ticks=1000))
    state = arm.read()
    assert state["shoulder_position"] == pytest.approx(1.2, abs=0.01)
    assert state["sensordata"][2] == pytest.approx(1)
    check_snapshots(arm, elbow_motor=0.5)

    completed(arm.call(STEP, ticks=10, action={"shoulder": -1, "elbow_motor": 1}))
    completed(arm.stop())
    state = arm.read()
    assert (state["elbow_motor"], state["shoulder"]) == (0, state["shoulder_position"])
    assert verdict(arm.call(STEP)) == ("rejected", "MHS.SAFETY.ESTOP_ENGAGED")
    arm.reset()
    completed(arm.call(STEP))


def test_a_model_s_missing_range_is_marked_and_its_divergence_fails(facility, name, tmp_path):
    model = tmp_path / "loose.xml"
    model.write_text(ARM.read_text().replace(' ctrlrange="-1 1"', ""))
    wrap(tmp_path, "mujoco", model)
    profile = tmp_path / "world.toml"
    check = labfabric("profile", "check", profile)
    assert check.returncode != 0 and "states no range" in check.stderr

    filled = "limit = { min = -1e10, max = 1e10 }"
    profile.write_text(re.sub(r'limit = ".*"', filled, profile.read_text()))
    arm = add(facility, name, tmp_path)
    receipt = arm.call(STEP, ticks=100, action={"elbow_motor": 1e10})
    assert receipt["status"] == "failed" and "diverged" in receipt["error"]["message"]
    completed(arm.call(RESET))
    completed(arm.call(STEP))


def test_a_snapshot_that_is_refused_changes_nothing(monkeypatch):
    monkeypatch.syspath_prepend(SDK)
    from labfabric.adapter import Failed
    from labfabric.simulators.mujoco import Model
    from labfabric.simulators.world import World

    world = World(Model(str(ARM)), takes_snapshots=True)
    world.set("shoulder", 2.5)
    past_the_limit = world.engine_state()
    world.step(10, {"shoulder": 1})
    state = world.engine_state()
    for refused in [past_the_limit, json.dumps([5, 5, False, [1, 2]]), state[:-9]]:
        with pytest.raises(Failed, match="no state of this world"):
            world.restore(refused)
        assert world.engine_state() == state
