"""A Gymnasium environment as a world. A tick is one call of its `step`."""

# mypy: disable-error-code="import-not-found,import-untyped"
import math
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.seeding import np_random

from labfabric.adapter import Failed
from labfabric.simulators.names import Names
from labfabric.simulators.world import Control, Quantity

#: The most that a bench reads as one property.
_MAX_NUMBERS = 16_384
_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

_Path = tuple[Any, ...]


class Environment:
    """`name` and `arguments` are those of `gymnasium.make`."""

    def __init__(self, name: str, /, **arguments: Any) -> None:
        self.env: Any = gymnasium.make(name, disable_env_checker=True, **arguments)
        inner = self.env.unwrapped
        # Gymnasium has no field for a step's duration. These are what its own environments use.
        seconds = getattr(inner, "dt", None) or getattr(inner, "tau", 0)
        self.timestep_ms = float(f"{seconds * 1000:.12g}") if np.isscalar(seconds) else 0.0
        names = Names()
        self.controls = [
            control
            for path, space in _leaves(self.env.action_space)
            for control in _controls(_label("action", path), space, names)
        ]
        self.readings: list[Quantity] = []
        #: The parts of an observation that a bench cannot hold.
        self.left_out: list[str] = []
        self._paths: dict[str, _Path] = {}
        for path, space in _leaves(self.env.observation_space):
            label = _label("observation", path)
            if not isinstance(space, _NUMERIC) or math.prod(space.shape) > _MAX_NUMBERS:
                self.left_out.append(label)
                continue
            summary = f"An observation in {space}" if len(str(space)) < 200 else "An observation"
            reading = Quantity(names.take(label), summary, "array" if space.shape else _type(space))
            self.readings.append(reading)
            self._paths[reading.name] = path
        self._values: dict[str, Any] = {}

    def reset(self, seed: int) -> None:
        observation, _ = self.env.reset(seed=seed)
        for control in self.controls:
            self.set(control.name, min(max(0, control.low), control.high))
        self._note(observation)

    def reseed(self, seed: int) -> None:
        self.env.unwrapped.np_random = np_random(seed)[0]

    def set(self, control: str, value: float) -> None:
        self._values[control] = float(value)

    def advance(self) -> dict[str, Any]:
        numbers = (self._values[it.name] for it in self.controls)
        action = _assemble(self.env.action_space, numbers)
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._note(observation)
        ending = {"terminated": bool(terminated), "truncated": bool(truncated)}
        return ending | {"reward": float(reward)}

    def _note(self, observation: Any) -> None:
        for name, path in self._paths.items():
            part = observation
            for key in path:
                part = part[key]
            numbers = np.asarray(part, dtype=float)
            self._values[name] = numbers.ravel().tolist() if numbers.shape else numbers.item()

    def halt(self) -> None:
        """Gymnasium does not say which action is a safe one, and none acts between steps."""

    def values(self) -> dict[str, Any]:
        return dict(self._values)

    def save(self) -> Any:
        """Gymnasium has no snapshots, so this takes the numbers that each wrapper and the
        environment hold. It is no pickle: a snapshot comes from a caller, and must not run code.
        """
        return [self._values, [_attributes(layer) for layer in self._layers()]]

    def load(self, saved: Any) -> None:
        values, layers = saved
        self._values = {name: values[name] for name in self._values}
        for layer, attributes in zip(self._layers(), layers, strict=True):
            replaceable = _attributes(layer).keys()
            for name in replaceable - attributes.keys():
                delattr(layer, name)
            for name, value in attributes.items():
                if name in replaceable or not hasattr(layer, name):
                    vars(layer)[name] = _decode(value, vars(layer).get(name))

    def _layers(self) -> Iterator[Any]:
        layer = self.env
        while isinstance(layer, gymnasium.Wrapper):
            yield layer
            layer = layer.env
        yield layer


def _leaves(space: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


def _label(root: str, path: _Path) -> str:
    return "_".join(map(str, (root, *path)))


def _type(space: Any) -> str:
    return "number" if np.issubdtype(space.dtype, np.floating) else "integer"


def _controls(label: str, space: Any, names: Names) -> Iterator[Control]:
    """One for each number of an action."""
    if isinstance(space, spaces.Box):
        lows, highs = space.low, space.high
    elif isinstance(space, spaces.Discrete):
        lows, highs = space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        lows, highs = space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        lows, highs = np.zeros(space.shape, int), np.ones(space.shape, int)
    else:
        raise Failed(f"an action in {space} has no fixed set of numbers")
    bounds = list(zip(np.ravel(lows), np.ravel(highs), strict=True))
    for index, (low, high) in enumerate(bounds):
        name = names.take(label if len(bounds) == 1 else f"{label}_{index}")
        summary = "The action of each tick" if len(bounds) == 1 else "Part of each tick's action"
        # By way of its text, a 32-bit bound of 0.4 stays 0.4.
        low, high = (float(str(end + 0)) for end in (low, high))
        yield Control(name, summary, _type(space), low=low, high=high)


def _assemble(space: Any, numbers: Iterator[float]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _assemble(part, numbers) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, numbers) for part in space.spaces)
    if isinstance(space, spaces.Discrete):
        return int(next(numbers))
    taken = [next(numbers) for _ in range(math.prod(space.shape))]
    return np.array(taken).astype(space.dtype).reshape(space.shape)


class _NotData(Exception):
    pass


def _attributes(layer: Any) -> dict[str, Any]:
    attributes = {}
    for name, value in vars(layer).items():
        try:
            attributes[name] = _encode(value)
        except _NotData:
            continue
    return attributes


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.name, value.tolist()]}
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encode(it) for it in value]}
    if isinstance(value, np.random.Generator) and isinstance(value.bit_generator, np.random.PCG64):
        return {"random": value.bit_generator.state}
    if type(value).__name__ == "MjData":
        from labfabric.simulators.mujoco import save_data

        return {"mujoco": save_data(value.model, value)}
    raise _NotData


def _decode(saved: Any, present: Any = None) -> Any:
    match saved:
        case None | bool() | int() | float():
            return saved
        case {"array": [dtype, numbers]} if np.dtype(dtype).kind in "biuf":
            return np.array(numbers, dtype)
        case {"scalar": [dtype, number]} if np.dtype(dtype).kind in "biuf":
            return np.dtype(dtype).type(number)
        case {"list": items}:
            return [_decode(it) for it in items]
        case {"tuple": items}:
            return tuple(_decode(it) for it in items)
        case {"random": state}:
            generator = np.random.Generator(np.random.PCG64())
            generator.bit_generator.state = state
            return generator
        case {"mujoco": state}:
            from labfabric.simulators.mujoco import load_data

            load_data(present.model, present, state)
            return present
    raise ValueError("it holds something other than numbers")
