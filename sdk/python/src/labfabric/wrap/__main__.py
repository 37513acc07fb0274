"""`labfabric wrap`, which has the help for these options."""

import argparse
import hashlib
import importlib.metadata
import os
import re
import shlex
import sys
from pathlib import Path

from ..adapter import explain
from . import draft, simulator
from .driver import LIBRARIES, WITHOUT_EPICS, Driver, Inspection, Unusable, load
from .isolation import ReachesOut
from .members import Value
from .program import Program
from .selection import Selection, select

#: With more properties than this, the user is told of --only.
_MANY = 8


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("labfabric wrap")
    parser.add_argument("library", choices=LIBRARIES + simulator.SIMULATORS)
    parser.add_argument("driver")
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--name")
    parser.add_argument("--only", action="append", default=[])
    parser.add_argument("--arg", action="append", default=[])
    parser.add_argument("--connect")
    return parser.parse_args(words)


def _name(options: argparse.Namespace, title: str) -> str:
    if options.name is not None and not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", options.name):
        raise Unusable("a name is up to 40 lower-case letters, digits, `_` and `-`")
    return options.name or re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")[:40]


def wrap_simulator(options: argparse.Namespace) -> tuple[Path, simulator.Trial]:
    library, target, out = options.library, options.driver, options.out
    if options.only or options.connect is not None:
        raise Unusable("--only and --connect are for drivers, and this is a simulator")
    title = Path(target).stem if library == "mujoco" else target.rpartition(":")[2]
    name = _name(options, title)
    sys.path.append(os.getcwd())
    engine, twin = (simulator.load(library, target, options.arg) for _ in range(2))
    trial = simulator.try_out(engine, twin)

    profile, adapter = out / f"{name}.toml", out / f"{name}_adapter.py"
    # Compiled, a model holds the files that it includes, so the signature covers them all.
    compiled = [f"{name}.mjb"] if library == "mujoco" else []
    program = Program(library, compiled[0] if compiled else target, out)
    flags = [] if trial.restores else [simulator.NO_SNAPSHOTS]
    keys: dict[str, object] = {
        "command": [sys.executable, "-P", adapter.name, *options.arg, *flags],
        "files": [adapter.name, *compiled, *program.files()],
    }
    if program.folders:
        keys["permissions.paths"] = [f"ro:{it}" for it in program.folders]
    text = simulator.profile(name, library, title, engine, trial, keys)
    _save(profile, text, adapter, program.text({}))
    for file in compiled:
        engine.compile_to(str(out / file))
    return profile, trial


def wrap(options: argparse.Namespace) -> tuple[Path, Selection]:
    name = _name(options, options.driver.rpartition(":")[2])
    # Last, so that a file of the working folder cannot stand in for a library.
    sys.path.append(os.getcwd())
    if options.connect is None:
        os.environ.update(WITHOUT_EPICS)
    driver = load(options.library, options.driver, options.arg, options.connect)
    inspection = _inspect(driver, options.connect)
    patterns = [it.strip() for listed in options.only for it in listed.split(",") if it.strip()]
    selection = select(inspection.members, patterns)

    profile, adapter = options.out / f"{name}.toml", options.out / f"{name}_adapter.py"
    program = Program(options.library, options.driver, options.out)
    arguments, files = _arguments(options.arg, driver, program)
    heading = draft.Heading(
        name=name,
        library=options.library,
        driver=options.driver,
        version=importlib.metadata.version(options.library),
        # With -P, a file beside the adapter cannot stand in for a library.
        command=[sys.executable, "-P", adapter.name, *arguments],
        files=[adapter.name, *program.files(), *files],
        permissions=driver.permissions() | {"paths": [f"ro:{it}" for it in program.folders]},
        greeting=inspection.greeting,
        commands=driver.commands(inspection.members),
    )
    _save(profile, draft.profile(heading, selection), adapter, program.text(driver.environment()))
    return profile, selection


def _inspect(driver: Driver, address: str | None) -> Inspection:
    if address is None:
        try:
            return driver.inspect()
        except ReachesOut as what:
            raise Unusable(
                f"the driver's constructor opens {what}; add --connect to let it"
            ) from None
    driver.require_arguments()
    try:
        driver.connect(address or None)
    except Exception as error:
        raise Unusable(f"the driver could not connect: {explain(error)}") from error
    return Inspection(driver.members())


def _arguments(given: list[str], driver: Driver, program: Program) -> tuple[list[str], list[str]]:
    """The constructor's arguments as the adapter gets them, and the files that they name."""
    arguments, files = [], []
    for argument in given:
        key, _, text = argument.partition("=")
        # PyVISA takes a simulator's file as `FILE@sim`.
        file = text.removesuffix("@sim")
        if os.path.isfile(file):
            files.append(program.relative(file))
            text = files[-1] + text.removeprefix(file)
        arguments.append(f"{key}={text}")
    parts = "{address}, {host}, {port} and {path} stand for the device's address and its parts"
    for key in driver.missing_arguments():
        arguments.append(draft.mark(f"write '{key}=VALUE', which the driver needs; {parts}"))
    return arguments, files


def _save(profile: Path, text: str, adapter: Path, program: str) -> None:
    """Replaces an earlier draft, but nothing that a person has worked on."""

    def seal(drafted: bytes, code: str) -> str:
        digest = hashlib.sha256(drafted + code.encode()).hexdigest()[:16]
        return f"{code}\n# Tells `labfabric wrap` whether the draft was edited: {digest}\n"

    if profile.exists():
        former = adapter.read_text("utf-8", "replace") if adapter.exists() else ""
        if seal(profile.read_bytes(), former.rpartition("\n# Tells")[0]) != former:
            raise Unusable(
                f"{profile} has been edited; remove it, or choose another --name or --out"
            )
    elif adapter.exists() and "labfabric wrap" not in adapter.read_text("utf-8", "replace"):
        raise Unusable(f"{adapter} exists; choose another --name or --out")
    profile.parent.mkdir(parents=True, exist_ok=True)
    adapter.write_text(seal(text.encode(), program), "utf-8")
    profile.write_text(text, "utf-8")


def _report_on_simulator(profile: Path, trial: simulator.Trial) -> None:
    print(f"Wrote {profile} and its adapter.")
    print(f"  the same run from the same seed: {'yes' if trial.repeats else 'no'}")
    print(f"  snapshot and restore: {'yes' if trial.restores else 'no'}")
    if marks := profile.read_text("utf-8").count(draft.MARK):
        check = f"labfabric profile check {shlex.quote(str(profile))}"
        print(f"It has {marks} marks for you to fill in. `{check}` lists them.")
    else:
        print(f"`labfabric add {shlex.quote(str(profile))}` puts it on a bench.")


def main() -> int:
    options = parse(sys.argv[1:])
    try:
        if options.library in simulator.SIMULATORS:
            _report_on_simulator(*wrap_simulator(options))
            return 0
        profile, selection = wrap(options)
    except (Unusable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    properties = sum(isinstance(it, Value) for it in selection.picked)
    actions = len(selection.picked) - properties
    marks = profile.read_text("utf-8").count(draft.MARK)
    print(f"Wrote {profile} and its adapter.")
    print(f"  properties: {properties}, actions: {actions}, left out: {len(selection.left_out)}")
    if properties > _MANY and not selection.is_chosen:
        print(
            "  Most work needs few of these. Wrap it again with --only NAME,NAME to have just those."
        )
    check = f"labfabric profile check {shlex.quote(str(profile))}"
    print(f"It has {marks} marks for you to fill in. `{check}` lists them.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
