"""Fills in a draft's marks, as its user would in an editor."""

import re

MARK = r'"FILL IN:(?:[^"\\]|\\.)*"'


def fill(text: str, answers: dict[str, str | None]) -> str:
    """A key is that of a mark, such as `unit`, or `volt.unit` for one entry. None removes a line."""
    lines, entry = [], ""
    for line in text.splitlines():
        if named := re.match(r'name = "(.*)"', line):
            entry = named[1]
        if marked := re.search(rf"([\w.]+) = \[?{MARK}", line):
            key = next(it for it in (f"{entry}.{marked[1]}", marked[1]) if it in answers)
            if answers[key] is None:
                continue
            line = re.sub(MARK, lambda _, key=key: answers[key], line)
        lines.append(line)
    return "\n".join(lines) + "\n"


def fill_anyhow(text: str) -> str:
    """With values that are only well formed, to see whether the rest of the draft is."""
    text = re.sub(rf"(?m)^(command = .*?), {MARK}.*", r"\1]", text)
    text = text.replace("\ncommands = [", '\ncommands = ["off",')
    answers = {"risk": '"R1"', "safe_state": '"Off."', "wire.send": '["off"]', "type": '"number"'}
    answers |= {"unit": '"1"', "limit": "{ min = 0, max = 1 }", "tolerance": "0"}
    answers |= {"max_duration_ms": "1000"}
    return fill(text, answers | dict.fromkeys(["notes", "physical", "safe", "readback"]))
