"""docs/tutorial.md, typed into a terminal from top to bottom."""

import os
import re
import subprocess

from manual import DOCS
from waiting import eventually


def test_the_tutorial_does_what_it_says(new_host):
    page = (DOCS / "tutorial.md").read_text()
    (_, up), *blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    host = new_host("learner")
    facility = host.start(up)
    eventually(lambda: facility.has_said("labfabric devices"))

    script = "".join(text for kind, text in blocks if kind == "sh")
    script = re.sub(r"^(.*?) +# refused.*", r"if \1; then exit 99; fi", script, flags=re.MULTILINE)
    keyboard, terminal = os.openpty()
    screen = host.folder / "screen"
    with screen.open("w") as output:
        shell = subprocess.Popen(
            [*host.entering("--net", "--mount", "--wd"), "bash", "-ec", script],
            env=host.environment,
            stdin=terminal,
            stdout=output,
            stderr=output,
        )
    eventually(lambda: "Type `reset`" in screen.read_text() or shell.poll() is not None)
    os.write(keyboard, b"reset\n")
    assert shell.wait(timeout=300) == 0, screen.read_text()

    shown = " ".join(screen.read_text().split())
    for line in "".join(text for kind, text in blocks if kind == "text").splitlines():
        parts = [re.escape(" ".join(part.split())) for part in line.split("…")]
        assert re.search(".{0,200}".join(parts), shown), (line, screen.read_text())
    facility.terminate()
