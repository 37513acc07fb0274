"""The adapter program of a draft, and what it must be able to read under a bench."""

import json
import os
import sys
from pathlib import Path

from .driver import Unusable


class Program:
    """A bench has neither this shell's PYTHONPATH nor its working folder, so both are noted."""

    def __init__(self, library: str, driver: str, out: Path) -> None:
        self._library, self._driver, self._out = library, driver, out
        listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        folders = dict.fromkeys(map(os.path.abspath, listed))
        #: The working folder may hold a bench's key, so it is never made readable as a whole.
        self.folders = [it for it in folders if os.path.isdir(it) and it != os.getcwd()]
        self._modules = dict(sorted(self._local_modules()))

    def _local_modules(self) -> list[tuple[str, str | None]]:
        found: list[tuple[str, str | None]] = []
        for name, module in list(sys.modules.items()):
            place = Path.cwd().joinpath(*name.split("."))
            file = getattr(module, "__dict__", {}).get("__file__")
            if file in (f"{place}.py", f"{place}/__init__.py"):
                found.append((name, self.relative(file)))
            elif file is None and str(place) in getattr(module, "__dict__", {}).get("__path__", ()):
                found.append((name, None))
        if len(found) > 200:
            raise Unusable("the driver uses over 200 modules of this folder; install it with pip")
        return found

    def relative(self, file: str) -> str:
        return os.path.relpath(os.path.realpath(file), os.path.realpath(self._out))

    def files(self) -> list[str]:
        """The user's own modules, which the signature then covers."""
        return [it for it in self._modules.values() if it]

    def text(self, environment: dict[str, str]) -> str:
        lines = [
            '"""Written by `labfabric wrap`. The profile beside it says what is offered."""',
            "",
        ]
        if environment:
            lines += ["import os", "", f"os.environ.update({json.dumps(environment)})", ""]
        if self.folders:
            lines += ["import sys", "", f"sys.path[1:1] = {json.dumps(self.folders)}", ""]
        modules = f", {self._modules!r}" if self._modules else ""
        lines += ["from labfabric.wrap import serve", ""]
        lines += [f'serve("{self._library}", "{self._driver}"{modules})', ""]
        return "\n".join(lines)
