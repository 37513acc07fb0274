"""Prints docs/compatibility.md: the registry's claims, and then the bundled profiles."""

import tomllib
from pathlib import Path
from typing import Any

from facility import succeed

ROOT = Path(__file__).parents[2]

INTRODUCTION = """
## Bundled profiles

**None of these has met a real instrument.** Try each with `labfabric profile probe` before you
rely on it. `labfabric profile show NAME` prints one, with its notes and the sources of its facts.
A limit that depends on the sample waits for your [site limits](site-limits.md).

Each is tested against a transcript, which was written from those sources and not recorded. Where
someone else has written a simulator, the profile also drives that through a bench. A simulator
that was written from a manual can share a misreading of it. `psu` and `pump`, above, are
Labfabric's own simulated instruments.

| Profile | Instrument | Risk | After a stop | Tested against |
|---|---|---|---|---|
"""


def row(profile: dict[str, Any]) -> str:
    name = profile["name"]
    tests = [f"[A transcript](../drivers/transcripts/{name}.txt)"]
    if "simulation" in profile:
        tests.append(profile["simulation"]["engine"])
    stop = profile["stop"]["safe_state"] if "stop" in profile else "It only measures."
    link = f"[`{name}`](../drivers/profiles/{name}.toml)"
    return f"| {link} | {profile['title']} | {profile['risk']} | {stop} | {'; '.join(tests)} |\n"


def page() -> str:
    claims = succeed("registry", "matrix", "../registry/index", cwd=ROOT / "docs")
    names = sorted(it.stem for it in ROOT.glob("drivers/transcripts/*.txt"))
    texts = [(ROOT / f"drivers/profiles/{name}.toml").read_text() for name in names]
    return claims + INTRODUCTION + "".join(row(tomllib.loads(text)) for text in texts)


if __name__ == "__main__":
    print(page(), end="")
