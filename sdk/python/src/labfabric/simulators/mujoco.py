"""A MuJoCo model as a world. A tick is one step of its physics."""

# mypy: disable-error-code="import-not-found,import-untyped"
import math
import os
from typing import Any

# Nothing is drawn, so MuJoCo need not look for a display.
os.environ.setdefault("MUJOCO_GL", "disable")

import mujoco
import numpy as np

from labfabric.adapter import Failed
from labfabric.simulators.names import Names
from labfabric.simulators.world import Control, Quantity

_WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
_UNITS = {int(mujoco.mjtJoint.mjJNT_HINGE): "rad", int(mujoco.mjtJoint.mjJNT_SLIDE): "m"}
_DIVERGED = [
    mujoco.mjtWarning.mjWARN_BADQPOS,
    mujoco.mjtWarning.mjWARN_BADQVEL,
    mujoco.mjtWarning.mjWARN_BADQACC,
]


class Model:
    """A reset goes to `keyframe`, and moves each joint by up to `noise`, as the seed has it."""

    def __init__(self, path: str, keyframe: str | None = None, noise: float = 0) -> None:
        # MuJoCo would write its warnings to a file.
        mujoco.set_mju_user_warning(print)
        is_binary = path.endswith(".mjb")
        load = mujoco.MjModel.from_binary_path if is_binary else mujoco.MjModel.from_xml_path
        self.model = model = load(path)
        # By default, a simulation that diverges starts again without a word.
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
        self._data, self._copy = mujoco.MjData(model), mujoco.MjData(model)
        self._keyframe = None if keyframe is None else model.key(keyframe).id
        self.noise = float(noise)
        self.timestep_ms = float(f"{model.opt.timestep * 1000:.12g}")
        self.controls: list[Control] = []
        self.readings: list[Quantity] = []
        self._control_at: dict[str, int] = {}
        #: The joint and the gear of each control that is a joint's target.
        self._servos: dict[str, tuple[int, float]] = {}
        #: Where each reading is: an array of MuJoCo's data, and the place in it.
        self._places: dict[str, tuple[str, int | slice]] = {}
        self._joints = [it for it in range(model.njnt) if model.jnt_type[it] in _UNITS]
        names = Names()
        for actuator in range(len(model.actuator_trntype)):
            self._add_controls(actuator, names)
        self._add_readings(names)

    def _add_controls(self, actuator: int, names: Names) -> None:
        model = self.model
        label = mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_ACTUATOR, actuator)
        label = label or f"actuator_{actuator}"
        # In older versions, every actuator has one control.
        first, count = actuator, 1
        if hasattr(model, "actuator_ctrladr"):
            first, count = model.actuator_ctrladr[actuator], model.actuator_ctrlnum[actuator]
        for at in range(first, first + count):
            control = Control(names.take(label), f"The control of the actuator {label}")
            if model.actuator_ctrllimited[at]:
                control.low, control.high = map(float, model.actuator_ctrlrange[at])
            if count == 1 and self._is_servo(actuator):
                self._aim_at_joint(control, actuator)
            elif control.low <= 0 <= control.high:
                control.safe = 0
            self.controls.append(control)
            self._control_at[control.name] = at

    def _is_servo(self, actuator: int) -> bool:
        """Whether its control is the position at which it stops pushing its joint."""
        model, dynamics = self.model, mujoco.mjtDyn
        passes_on = (dynamics.mjDYN_NONE, dynamics.mjDYN_FILTER, dynamics.mjDYN_FILTEREXACT)
        gain, bias = model.actuator_gainprm[actuator], model.actuator_biasprm[actuator]
        return bool(
            model.actuator_trntype[actuator] == int(mujoco.mjtTrn.mjTRN_JOINT)
            and model.actuator_trnid[actuator, 0] in self._joints
            and model.actuator_dyntype[actuator] in map(int, passes_on)
            and model.actuator_gaintype[actuator] == int(mujoco.mjtGain.mjGAIN_FIXED)
            and model.actuator_biastype[actuator] == int(mujoco.mjtBias.mjBIAS_AFFINE)
            and gain[0] == -bias[1] != 0
        )

    def _aim_at_joint(self, control: Control, actuator: int) -> None:
        model = self.model
        joint = int(model.actuator_trnid[actuator, 0])
        output = getattr(model, "actuator_outadr", range(actuator + 1))[actuator]
        gear = float(model.actuator_gear[output, 0])
        self._servos[control.name] = joint, gear
        control.summary = f"The target of the joint {model.joint(joint).name or joint}"
        if gear == 1:
            control.unit = _UNITS[model.jnt_type[joint]]
        else:
            control.summary += f", times {gear:g}"
        if model.jnt_limited[joint]:
            low, high = sorted(float(end) * gear for end in model.jnt_range[joint])
            control.low, control.high = max(control.low, low), min(control.high, high)

    def _add_readings(self, names: Names) -> None:
        model = self.model

        def add(label: str, summary: str, unit: str, array: str, at: int | slice) -> None:
            kind = "array" if isinstance(at, slice) else "number"
            reading = Quantity(names.take(label), summary, kind, unit)
            self.readings.append(reading)
            self._places[reading.name] = array, at

        # These come first, because a profile may have no room for all that follow.
        add("qpos", "Every position, in MuJoCo's order and units", "1", "qpos", slice(None))
        add("qvel", "Every velocity, in MuJoCo's order and units", "1", "qvel", slice(None))
        if model.nsensordata:
            summary = "Every sensor, in MuJoCo's order and units"
            add("sensordata", summary, "1", "sensordata", slice(None))
        labels = {joint: model.joint(joint).name or f"joint_{joint}" for joint in self._joints}
        for joint, label in labels.items():
            unit, summary = _UNITS[model.jnt_type[joint]], f"The position of the joint {label}"
            if model.jnt_limited[joint]:
                summary += ", whose range is {:g} to {:g}".format(*model.jnt_range[joint])
            add(f"{label}_position", summary, unit, "qpos", int(model.jnt_qposadr[joint]))
        for joint, label in labels.items():
            unit, summary = _UNITS[model.jnt_type[joint]], f"The velocity of the joint {label}"
            add(f"{label}_velocity", summary, f"{unit}/s", "qvel", int(model.jnt_dofadr[joint]))

    def compile_to(self, path: str) -> None:
        mujoco.mj_saveModel(self.model, path)

    def reset(self, seed: int) -> None:
        model, data = self.model, self._data
        mujoco.mj_resetData(model, data)
        if self._keyframe is not None:
            mujoco.mj_resetDataKeyframe(model, data, self._keyframe)
        random = np.random.default_rng(seed)
        for joint in self._joints if self.noise else []:
            at = model.jnt_qposadr[joint]
            ends = model.jnt_range[joint] if model.jnt_limited[joint] else (-math.inf, math.inf)
            data.qpos[at] = np.clip(data.qpos[at] + random.uniform(-self.noise, self.noise), *ends)
        for control in self.controls:
            self._set_within_limits(control, data.ctrl[self._control_at[control.name]])

    def reseed(self, seed: int) -> None:
        """Only a reset draws random numbers."""

    def set(self, control: str, value: float) -> None:
        self._data.ctrl[self._control_at[control]] = value

    def _set_within_limits(self, control: Control, value: float) -> None:
        self.set(control.name, min(max(value, control.low), control.high))

    def advance(self) -> dict[str, Any]:
        if not self._has_diverged():
            mujoco.mj_step(self.model, self._data)
        if self._has_diverged():
            raise Failed("the simulation has diverged; reset it, or shorten the model's timestep")
        return {}

    def _has_diverged(self) -> bool:
        return any(self._data.warning[it].number for it in _DIVERGED)

    def halt(self) -> None:
        """A servo holds its joint where it is. Any other control goes as near to 0 as it may."""
        for control in self.controls:
            target = 0.0
            if servo := self._servos.get(control.name):
                joint, gear = servo
                target = float(np.nan_to_num(self._data.qpos[self.model.jnt_qposadr[joint]])) * gear
            self._set_within_limits(control, target)

    def values(self) -> dict[str, Any]:
        # After a step, the sensors show the moment before it. They are brought up to date in a
        # copy, so that a reading changes nothing.
        mujoco.mj_setState(self.model, self._copy, np.array(self.save()), _WHOLE_STATE)
        if self.model.nsensordata:
            mujoco.mj_forward(self.model, self._copy)
        values = {name: float(self._copy.ctrl[at]) for name, at in self._control_at.items()}
        for name, (array, at) in self._places.items():
            values[name] = getattr(self._copy, array)[at].tolist()
        return values

    def save(self) -> Any:
        return save_data(self.model, self._data)

    def load(self, saved: Any) -> None:
        load_data(self.model, self._data, saved)


def save_data(model: Any, data: Any) -> Any:
    state = np.empty(mujoco.mj_stateSize(model, _WHOLE_STATE))
    mujoco.mj_getState(model, data, state, _WHOLE_STATE)
    return state.tolist()


def load_data(model: Any, data: Any, saved: Any) -> None:
    state = np.array(saved, dtype=float)
    mujoco.mj_resetData(model, data)
    mujoco.mj_setState(model, data, state, _WHOLE_STATE)
