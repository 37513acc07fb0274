"""The tests type what the manual says, read from the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def block(containing, page="deployment.md"):
    """The first block of code on the page that holds this text."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    found = [block for block in blocks if containing in block]
    assert found, f"{page} has no block with {containing!r}"
    return found[0]


def line(start, page="deployment.md"):
    """The first command that begins so, without its comment."""
    lines = block(start, page).splitlines()
    return next(line for line in lines if line.startswith(start)).split("  #")[0].strip()
