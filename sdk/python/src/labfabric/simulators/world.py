"""The adapter of a world: a simulator in which time passes only when it is stepped."""

import hashlib
import json
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from labfabric.adapter import Adapter, Failed, NotFound, explain

#: A reply may have 64 KiB, and so may a receipt's output.
MAX_STATE_BYTES = 48_000
_MAX_NUMBERS_IN_A_STEP = 2000
#: Of the bench's timeout. A step that missed it would cost the process, and so the world.
_SHARE_OF_TIMEOUT = 0.7


@dataclass
class Quantity:
    """A value of a world, and what its engine states of it."""

    name: str
    summary: str
    type: str = "number"
    unit: str | None = "1"


@dataclass
class Control(Quantity):
    low: float = -math.inf
    high: float = math.inf
    #: What the stop sets it to, if that is a constant.
    safe: float | None = None


class Engine(Protocol):
    controls: list[Control]
    readings: list[Quantity]
    timestep_ms: float

    def reset(self, seed: int) -> None: ...

    def reseed(self, seed: int) -> None: ...

    def set(self, control: str, value: float) -> None: ...

    def advance(self) -> dict[str, Any]:
        """One tick. It returns `reward`, `terminated` and `truncated`, if the engine has them."""

    def halt(self) -> None: ...

    def values(self) -> dict[str, Any]:
        """Of every control and reading. An array is a list."""

    def save(self) -> Any:
        """All that the future depends on, as JSON values."""

    def load(self, saved: Any) -> None:
        """`saved` comes from a caller, and may be anything."""


class World:
    def __init__(self, engine: Engine, takes_snapshots: bool) -> None:
        self._engine, self._takes_snapshots = engine, takes_snapshots
        self.reset()

    def reset(self, seed: int = 0) -> dict[str, Any]:
        self._seed, self._tick, self._is_over = int(seed), 0, False
        self._engine.reset(self._seed)
        return {"observation": self._observation(), "seed": self._seed}

    def reseed(self, seed: int) -> dict[str, Any]:
        self._seed = int(seed)
        self._engine.reseed(self._seed)
        return {"accepted": True, "seed": self._seed}

    def set(self, control: str, value: float) -> None:
        if all(it.name != control for it in self._engine.controls):
            raise NotFound(f"the simulator has no control {control}; wrap it again")
        self._engine.set(control, value)

    def step(
        self,
        ticks: int = 1,
        action: dict[str, float] | None = None,
        must_end: Callable[[], str | None] = lambda: None,
    ) -> dict[str, Any]:
        """It ends early with the episode. `must_end` gives the reason for any other early end."""
        if self._is_over:
            raise Failed("the episode is over; reset the world")
        for command, value in (action or {}).items():
            self.set(command.removeprefix("set."), value)
        output: dict[str, Any] = {}
        done = 0
        while done < ticks and not self._is_over:
            if why := must_end():
                raise Failed(f"{why} after {done} of {ticks} ticks")
            outcome = self._engine.advance()
            if "reward" in outcome:
                outcome["reward"] += output.get("reward", 0)
            output |= outcome
            self._is_over = bool(outcome.get("terminated") or outcome.get("truncated"))
            self._tick += 1
            done += 1
        timing = {"ticks": done, "elapsed_ms": done * self._engine.timestep_ms}
        observation = self._observation() | timing
        return output | {"observation": observation, "tick": self._tick, "seed": self._seed}

    def halt(self) -> None:
        self._engine.halt()

    def read(self, query: str) -> object:
        if query == "engine_state":
            return self.engine_state()
        values = self._engine.values()
        if query == "state":
            single = {name: it for name, it in values.items() if not isinstance(it, list)}
            return single | {"seed": self._seed, "tick": self._tick}
        if query not in values:
            raise NotFound(f"the simulator has no value {query}; wrap it again")
        return values[query]

    def engine_state(self) -> str:
        """What a snapshot needs. Without snapshots, a digest that puts arrays in the state's hash."""
        if not self._takes_snapshots:
            return hashlib.sha256(json.dumps(self._engine.values()).encode()).hexdigest()
        state = [self._seed, self._tick, self._is_over, self._engine.save()]
        return json.dumps(state, separators=(",", ":"), sort_keys=True)

    def restore(self, engine_state: str) -> dict[str, Any]:
        """A state that is refused leaves the world as it was."""
        former = self.engine_state()
        try:
            self._load(engine_state)
            values = self._engine.values()
            for control in self._engine.controls:
                if not control.low <= values[control.name] <= control.high:
                    raise Failed(f"{control.name} is past its limit")
        except Exception as error:
            self._load(former)
            raise Failed(f"that is no state of this world: {explain(error)}") from error
        return {}

    def _load(self, engine_state: str) -> None:
        seed, tick, is_over, saved = json.loads(engine_state)
        self._seed, self._tick, self._is_over = int(seed), int(tick), bool(is_over)
        self._engine.load(saved)

    def _observation(self) -> dict[str, Any]:
        """Arrays that do not fit a receipt are left out. They can still be read."""
        observation, room = {}, _MAX_NUMBERS_IN_A_STEP
        for name, value in self._engine.values().items():
            size = len(value) if isinstance(value, list) else 0
            if size <= room:
                observation[name] = value
                room -= size
        return observation


def serve(make_engine: Callable[[], Engine], takes_snapshots: bool) -> None:
    """Serves a bench until it has gone."""
    adapter = Adapter()
    world = World(make_engine(), takes_snapshots)
    # A stop runs beside a step, and must wait for the end of its tick.
    turn = threading.Lock()

    def step(**asked: Any) -> object:
        deadline = time.monotonic() + adapter.params["timeout_ms"] / 1000 * _SHARE_OF_TIMEOUT

        def must_end() -> str | None:
            if adapter.stopping.is_set():
                return "it was stopped"
            return "the time for one step ran out" if time.monotonic() > deadline else None

        return world.step(**asked, must_end=must_end)

    commands: dict[str, Callable[..., object]] = {
        "reset": world.reset,
        "seed": world.reseed,
        "step": step,
        "stop": world.halt,
        "restore": lambda engine_state, **_: world.restore(engine_state),
    }

    @adapter.fallback
    def answer(method: str, name: str, *value: Any) -> object:
        with turn:
            if method == "read":
                return world.read(name)
            if name in commands:
                return commands[name](**(value[0] if value else {}))
            world.set(name.removeprefix("set."), *value)
            return None

    adapter.serve()
