"""The versions of the libraries that this process has imported, for a bench's record.

It reads the installed metadata itself. `importlib.metadata` takes seconds in a large environment,
and a stop may be waiting for the adapter to start.
"""

import contextlib
import functools
import platform
import sys
from pathlib import Path
from typing import Any


def loaded() -> dict[str, str]:
    """By the name that a library is installed under."""
    return _versions(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _versions(_until_this_changes: int) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name, module in sys.modules.copy().items():
        if "." not in name and name not in sys.stdlib_module_names:
            # Any object can stand in for a module, and an odd one must not end the adapter.
            with contextlib.suppress(Exception):
                versions |= _versions_of(name, vars(module))
    return versions


def _versions_of(module: str, facts: dict[str, Any]) -> dict[str, str]:
    places = [facts["__file__"]] if facts.get("__file__") else facts.get("__path__", [])
    owners = _owners(module, [Path(place) for place in places])
    if not owners and isinstance(facts.get("__version__"), str):
        return {module: facts["__version__"]}
    return owners


def _owners(module: str, places: list[Path]) -> dict[str, str]:
    """What installed the module. The metadata of an editable install is not beside its code."""
    for folder in sys.path:
        installed = _installed(folder).get(module, [])
        is_here = any(place.is_relative_to(folder) for place in places)
        found = {name: version for name, version, editable in installed if is_here or editable}
        if found:
            return found
    return {}


@functools.cache
def _installed(folder: str) -> dict[str, list[tuple[str, str, bool]]]:
    """For each top-level module: a name, a version, and whether the install is editable."""
    found: dict[str, list[tuple[str, str, bool]]] = {}
    try:
        entries = [it for it in Path(folder).iterdir() if it.suffix in (".dist-info", ".egg-info")]
    except OSError:
        return found
    for entry in entries:
        name, _, rest = entry.stem.partition("-")
        version = rest.partition("-")[0]
        files = _text(entry / "top_level.txt") or _text(entry / "RECORD")
        modules = {line.partition("/")[0].partition(".")[0] for line in files.splitlines()}
        editable = '"editable":true' in _text(entry / "direct_url.json").replace(" ", "")
        for module in modules | {name.lower()} if version else ():
            found.setdefault(module, []).append((name.lower(), version, editable))
    return found


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
