"""From an engine's names to a profile's."""

import re

_MAX_CHARS = 56


class Names:
    """Gives each name once."""

    def __init__(self) -> None:
        self._taken = {"seed", "tick", "ticks", "elapsed_ms", "engine_state", "state"}

    def take(self, wanted: str) -> str:
        plain = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:_MAX_CHARS]
        name = plain = plain if plain[:1].isalpha() else f"n{plain}"
        number = 1
        while name in self._taken:
            number += 1
            name = f"{plain}_{number}"
        self._taken.add(name)
        return name
