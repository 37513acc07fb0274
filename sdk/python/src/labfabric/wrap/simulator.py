"""The profile of a Gymnasium environment or a MuJoCo model, from what the engine states."""

import importlib
import importlib.metadata
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..adapter import Failed, explain
from ..simulators.world import MAX_STATE_BYTES, Control, Engine, Quantity, World
from .draft import mark, table
from .driver import Unusable, parse_argument
from .members import MAX_ENTRIES

SIMULATORS = ("gymnasium", "mujoco")
NO_SNAPSHOTS = "--no-snapshots"

_TRIAL_SEEDS = (1, 2, 3)
_TRIAL_TICKS = 40
#: A step's class allows it 5 s.
_CALL_MS = 4500
_START_MS = 60_000


@dataclass
class Trial:
    """What an engine did when it was given the same commands twice."""

    repeats: bool
    restores: bool


def load(library: str, target: str, arguments: Sequence[str]) -> Any:
    """The engine. `arguments` are KEY=VALUE."""
    try:
        module = importlib.import_module(f"labfabric.simulators.{library}")
    except ImportError as error:
        remedy = f"install the SDK with its extra, as in `pip install './sdk/python[{library}]'`"
        raise Unusable(f"{error}; {remedy}") from error
    pairs = (it.partition("=") for it in arguments if it != NO_SNAPSHOTS)
    named = {key: parse_argument(text, None) for key, _, text in pairs}
    try:
        return (module.Model if library == "mujoco" else module.Environment)(target, **named)
    except Exception as error:
        raise Unusable(f"{target} cannot be loaded: {explain(error)}") from error


def try_out(first: Engine, second: Engine) -> Trial:
    """The fidelity contract claims only what two instances of the engine have shown here."""

    def play(world: World, seed: int, ticks: int = _TRIAL_TICKS) -> list[str]:
        choose, states = random.Random(seed), []
        for _ in range(ticks):
            try:
                output = world.step(1, {it.name: _any_value(it, choose) for it in first.controls})
            except Failed:
                break
            states.append(f"{output} {world.engine_state()}")
        return states

    def repeats(takes_snapshots: bool) -> bool:
        used, fresh = World(first, takes_snapshots), World(second, takes_snapshots)
        play(used, 0)
        for seed in _TRIAL_SEEDS:
            if used.reset(seed) != fresh.reset(seed) or play(used, seed) != play(fresh, seed):
                return False
        return True

    def restores(seed: int) -> bool:
        saved, other = World(first, True), World(second, True)
        saved.reset(seed)
        # State that a snapshot misses shows only if it differs between the two.
        play(saved, seed, ticks=2 * seed)
        state = saved.engine_state()
        other.restore(state)
        is_whole = len(state) <= MAX_STATE_BYTES and other.engine_state() == state
        return is_whole and play(saved, seed) == play(other, seed)

    try:
        if not repeats(takes_snapshots=False):
            return Trial(repeats=False, restores=False)
    except Exception as error:
        raise Unusable(f"the simulator cannot be stepped: {explain(error)}") from error
    try:
        return Trial(True, repeats(takes_snapshots=True) and all(map(restores, _TRIAL_SEEDS)))
    except Failed:
        return Trial(repeats=True, restores=False)


def _any_value(control: Control, choose: random.Random) -> float:
    low = control.low if math.isfinite(control.low) else min(control.high - 1, -1)
    high = control.high if math.isfinite(control.high) else max(low + 1, 1)
    if control.type == "integer":
        return choose.randint(int(low), int(high))
    return choose.uniform(low, high)


def profile(
    name: str, library: str, title: str, engine: Any, trial: Trial, adapter: dict[str, object]
) -> str:
    own = [
        Quantity("seed", "The seed of its random numbers", "integer", None),
        Quantity("tick", "Ticks since the last reset", "integer", None),
        Quantity("engine_state", "The engine's whole state, or its digest", "string", None),
    ]
    room = MAX_ENTRIES - len(own) - len(engine.controls)
    if room < 1:
        most = MAX_ENTRIES - len(own) - 1
        raise Unusable(f"it has {len(engine.controls)} controls, and a profile has room for {most}")
    origin = f"{library} {importlib.metadata.version(library)}"
    simulation, contract, notes = (_mujoco if library == "mujoco" else _gymnasium)(engine)
    if not trial.repeats:
        contract["determinism"] = {"kind": "none", "notes": "Two runs from one seed differed."}
    contract |= {"timestep_ms": engine.timestep_ms, "snapshot_restore": trial.restores}
    safe_state = simulation.pop("safe_state")
    simulation["gaps"] += ["No wall-clock pacing.", "Not compared with a real device."]
    device = {"version": 1, "name": name, "title": title, "risk": "R0", "notes": notes}
    source = {"source": "upstream_code", "ref": f"{origin}/{title}".replace(" ", "-")}
    properties = [_control(it, source) for it in engine.controls]
    properties += [_shape(it) for it in [*engine.readings[:room], *own]]
    tables = [
        table(f"# Written by `labfabric wrap`, with {origin}.", device),
        table("[adapter]", adapter | {"timeout_ms": _CALL_MS, "patience_ms": _START_MS}),
        table("[simulation]", {"engine": origin} | simulation),
        table("[simulation.world]", contract),
        table("[stop]", {"safe_state": safe_state, "latency_ms": _CALL_MS, "wire.send": ["stop"]}),
        table("[[resource]]", {"name": "world", "kind": "world.sim"}),
        *(table("[[resource.property]]", it) for it in properties),
    ]
    return "\n\n".join(tables) + "\n"


_Described = tuple[dict[str, Any], dict[str, Any], list[str]]


def _mujoco(engine: Any) -> _Described:
    simulation = {
        "safe_state": "Each servo holds its joint where it is, and other controls are nearest to 0.",
        "gaps": [
            "Contacts and joint limits are soft, so a force can push a joint a little past its range.",
            "Actuators and sensors are as ideal as the model has them; no noise is added.",
            "Lengths are taken to be in metres.",
        ],
    }
    seeded = {"kind": "seeded", "seed_control": "parameter"}
    contract = {
        "fidelity_level": "F1",
        "determinism": seeded if engine.noise else {"kind": "exact"},
    }
    return simulation, contract, [f"A tick is one step of the physics, {engine.timestep_ms:g} ms."]


def _gymnasium(engine: Any) -> _Described:
    gaps = [
        "No claim about dynamics, forces or contacts: an environment does not say what it models.",
        "Values are in the environment's own units, which it does not state.",
        *(f"{it} is too large, or not numbers, and is left out." for it in engine.left_out),
    ]
    simulation = {"safe_state": "Any: it moves only when it is stepped.", "gaps": gaps}
    determinism = {"kind": "seeded", "seed_control": "parameter"}
    duration = f"{engine.timestep_ms:g} ms" if engine.timestep_ms else "of no stated duration"
    note = f"A tick is one step of the environment, {duration}."
    if (frames := getattr(engine.env.unwrapped, "frame_skip", 1)) != 1 and engine.timestep_ms:
        note += f" It is {frames} steps of the physics, of {engine.timestep_ms / frames:g} ms."
    return simulation, {"fidelity_level": "F0", "determinism": determinism}, [note]


def _shape(quantity: Quantity) -> dict[str, object]:
    keys: dict[str, object] = {"name": quantity.name, "summary": quantity.summary}
    keys["type"] = quantity.type
    if quantity.unit:
        keys["unit"] = quantity.unit
    if quantity.type in ("array", "string"):
        return keys | {"wire.query": quantity.name}
    return keys | {"wire.query": "state", "wire.pointer": f"/{quantity.name}"}


def _control(control: Control, source: dict[str, str]) -> dict[str, object]:
    keys = _shape(control) | {"wire.set": f"set.{control.name}"}
    if math.isfinite(control.low) and math.isfinite(control.high):
        number = int if control.type == "integer" else float
        keys["limit"] = {"min": number(control.low), "max": number(control.high)} | source
    else:
        keys["limit"] = mark("the simulator states no range; write { min = …, max = … }")
    keys["readback"] = {"timeout_ms": _CALL_MS}
    return keys if control.safe is None else keys | {"safe": control.safe}
