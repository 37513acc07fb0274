"""Runs `labfabric wrap` on every instrument class of PyMeasure and QCoDeS, and counts the drafts.

    LABFABRIC=target/debug/labfabric target/interop/bin/python interop-tests/instruments/survey.py

A draft counts if `profile check` refuses it for its marks, and passes it once they are filled in.
The survey runs in a network namespace of its own, one class at a time. An argument keeps it to
the classes whose `MODULE:CLASS` fits that regular expression.
"""

import collections
import contextlib
import importlib
import inspect
import os
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from marks import fill_anyhow

sys.path.insert(0, str(Path(__file__).parents[2] / "sdk/python/src"))

from labfabric.wrap import __main__ as command
from labfabric.wrap.driver import Unusable

PACKAGES = {"pymeasure": "pymeasure.instruments", "qcodes": "qcodes.instrument_drivers"}
CPU_SECONDS = 60


def classes(library: str) -> Iterator[tuple[str, str | None]]:
    """Each public class, with None; or a module, with the reason why it cannot be imported."""
    accepts = importlib.import_module(f"labfabric.wrap.{library}").accepts
    package = importlib.import_module(PACKAGES[library])
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.", lambda _: None):
        try:
            module = importlib.import_module(found.name)
        except Exception as error:  # noqa: BLE001 - the survey reports it
            yield found.name, f"module not importable: {error}"
            continue
        for name, target in vars(module).items():
            is_own = accepts(target) and (target.__module__, target.__name__) == (found.name, name)
            is_base = found.name == "pymeasure.instruments.instrument"
            if (
                is_own
                and not is_base
                and not name.startswith("_")
                and not inspect.isabstract(target)
            ):
                yield f"{found.name}:{name}", None


def check(profile: Path) -> subprocess.CompletedProcess[str]:
    words = [os.environ["LABFABRIC"], "profile", "check", str(profile)]
    return subprocess.run(words, capture_output=True, text=True, timeout=300, check=False)


def attempt(library: str, driver: str, folder: str) -> str:
    try:
        profile, _ = command.wrap(command.parse([library, driver, "--out", folder]))
    except Unusable as error:
        return f"refused: {error}"
    if "this is a draft" not in (refusal := check(profile).stderr):
        return f"not taken for a draft: {refusal}"
    profile.write_text(fill_anyhow(profile.read_text()))
    checked = check(profile)
    return "draft" if checked.returncode == 0 else f"invalid once filled in: {checked.stderr}"


def in_a_child(library: str, driver: str) -> str:
    """A child shares the library's slow import, and takes a driver's leftovers with it."""
    with tempfile.TemporaryDirectory() as folder:
        outcome = Path(folder, "outcome")
        if (child := os.fork()) == 0:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            signal.alarm(10 * CPU_SECONDS)
            try:
                outcome.write_text(attempt(library, driver, folder))
            except BaseException as error:  # noqa: BLE001 - the child must not go on
                outcome.write_text(f"crashed: {error!r}")
            os._exit(0)
        os.waitpid(child, 0)
        return outcome.read_text() if outcome.exists() else "out of time"


def main() -> None:
    if len(sys.argv) < 3:
        wanted = sys.argv[1] if sys.argv[1:] else ""
        words = ["nice", "unshare", "-Urn", sys.executable, __file__, wanted, "isolated"]
        os.execvp(words[0], words)
    warnings.simplefilter("ignore")
    for library in PACKAGES:
        causes: collections.Counter[str] = collections.Counter()
        with contextlib.redirect_stdout(sys.stderr):
            found = [it for it in classes(library) if re.search(sys.argv[1], it[0])]
        for name, trouble in found:
            outcome = " ".join((trouble or in_a_child(library, name)).split())
            print(f"{name}: {outcome[:400]}", flush=True)
            causes[re.split(r" \(|;|(?<!refused):", outcome)[0]] += 1
        for cause, count in causes.most_common():
            print(f"== {library} {count:4} {cause}", flush=True)


if __name__ == "__main__":
    main()
