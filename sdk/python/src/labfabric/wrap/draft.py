"""The text of a draft. What the library does not state becomes a mark, which a bench refuses."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .members import MAX_ENTRIES, Member, Method, Scalar, Value
from .selection import Selection, owner_of

MARK = "FILL IN:"

# Longer than VISA's usual 2 to 5 s, so that the driver's own error arrives first.
_CALL_MS = 15_000
_START_MS = 60_000
_READBACK_MS = 5000
_STOP_MS = 10_000
_MAX_LISTED = 2000
# A profile has 1 MiB at most.
_MAX_COMMANDS = 10_000
_PLAIN_TEXT = re.compile(r"[A-Za-z0-9_+.-]+")


@dataclass
class Heading:
    name: str
    library: str
    #: As `MODULE:CLASS`.
    driver: str
    #: The library's version.
    version: str
    command: list[str]
    files: list[str]
    permissions: dict[str, list[str]]
    greeting: Sequence[str] = ()
    #: All that the driver can set or call.
    commands: Sequence[str] = ()

    @property
    def title(self) -> str:
        return self.driver.partition(":")[2]


def mark(advice: str) -> str:
    return f"{MARK} {textwrap.shorten(advice, 400, placeholder=' …')}"


def profile(heading: Heading, selection: Selection) -> str:
    parts = [_device(heading, selection), _adapter(heading), _stop(selection)]
    names: set[str] = set()
    for owner, members in selection.by_owner().items():
        name = re.sub(r"[^a-z0-9_.-]", "_", owner.lower())[-60:].lstrip("_.-") or "main"
        name = f"{name}-{len(names)}" if name in names else name
        names.add(name)
        parts.append(table("[[resource]]", {"name": name, "kind": "instrument"}))
        values = [it for it in members if isinstance(it, Value)]
        has_settings = any(it.is_writable for it in values)
        parts += [_property(it, heading, has_settings) for it in values]
        parts += [_action(it, values, heading) for it in members if isinstance(it, Method)]
    if len(heading.commands) <= _MAX_COMMANDS:
        parts.append(_commands(heading.commands))
    if selection.left_out:
        parts.append("\n".join(_left_out(selection)))
    return "\n\n".join(parts) + "\n"


def _device(heading: Heading, selection: Selection) -> str:
    keys: dict[str, object] = {"version": 1, "name": heading.name, "title": heading.title}
    keys["risk"] = mark(
        "R0 only measures, R1 can spoil a sample, R2 can damage equipment, R3 can hurt someone"
    )
    if any(isinstance(it, Value) for it in selection.picked):
        advice = (
            "the bench reads each property every 5 s. Add `sample = false` to any whose reading "
            "disturbs the instrument; then remove this line"
        )
        keys["notes"] = [mark(advice)]
    origin = f"{heading.driver}, with {heading.library} {heading.version}"
    return table(_comment(f"Drafted by `labfabric wrap` from {origin}."), keys)


def _adapter(heading: Heading) -> str:
    keys = {"command": heading.command, "files": heading.files}
    keys |= {f"permissions.{key}": listed for key, listed in heading.permissions.items() if listed}
    keys_text = table("[adapter]", keys | {"timeout_ms": _CALL_MS, "patience_ms": _START_MS})
    if not heading.greeting:
        return keys_text
    sent = textwrap.shorten(" | ".join(dict.fromkeys(heading.greeting)), 600, placeholder=" …")
    return _comment(f"Each time that it connects, even for a probe, the driver sends: {sent}") + (
        f"\n{keys_text}"
    )


def _stop(selection: Selection) -> str:
    settings = [it for it in selection.picked if isinstance(it, Value) and it.is_writable]
    switch = next((it.path for it in settings if it.kind == "boolean"), "PATH")
    keys = {
        "safe_state": mark(
            "say what a stop leaves, such as 'The output is off.' If it only measures, replace "
            "[stop] with `only_measures = true` at the top"
        ),
        "physical": mark(
            "say where the switch is that needs no software, or remove it for R0 or R1"
        ),
        "latency_ms": _STOP_MS,
        "wire.send": mark(
            "list what to set and to call, in order and by the driver's own names, as `wire.set` "
            f"has them; the form is [{{ to = '{switch}', value = false }}, 'METHOD']"
        ),
    }
    if any(isinstance(it, Value) for it in selection.picked):
        keys["safe"] = mark(
            "add a line such as `safe = false` to each property that shows the instrument to be "
            "off; then remove this line"
        )
    return table("[stop]", keys)


def _property(value: Value, heading: Heading, has_settings: bool) -> str:
    keys = _shape(value)
    if value.is_writable:
        keys |= _guards(value, heading) | {"readback": _readback(value)}
        keys |= {"wire.query": value.path, "wire.set": value.path}
    else:
        keys |= {"drifts": True, "wire.query": value.path}
        if value.caution:
            keys["sample"] = False
        # A measurement may be slow, and with a timeout of its own no command reads it. But the
        # bench needs something to ask after a stop, to hear that the instrument is there.
        if value.caution or has_settings and value.kind != "boolean":
            keys["wire.timeout_ms"] = _CALL_MS
    return table("[[resource.property]]", keys | _words(value))


def _action(method: Method, values: list[Value], heading: Heading) -> str:
    capability = re.sub(r"[^a-z0-9_.]", "_", f"{heading.library}.{method.path}".lower())
    keys: dict[str, object] = {"capability": f"x-cap.{capability}.v1"}
    if method.summary:
        keys["summary"] = method.summary
    if method.runs_while:
        keys["max_duration_ms"] = mark("write how many milliseconds it may take at most")
        keys["until"] = {"property": method.runs_while, "equals": False, "every_ms": 100}
    arguments = {it.name: f"{{{it.name}}}" for it in method.inputs}
    carried = next(iter(arguments.values())) if method.is_setter else arguments
    keys["wire.send"] = [{"to": method.path, "value": carried} if arguments else method.path]
    tables = [table("[[resource.action]]", keys)]
    for value in method.inputs:
        keys = _shape(value) | _guards(value, heading)
        keys["readback"] = _input_readback(value, values)
        tables.append(table("[[resource.action.input]]", keys | _words(value)))
    if method.output:
        keys = _shape(method.output) | {"wire.reply": "{value}"}
        tables.append(table("[[resource.action.output]]", keys))
    return "\n\n".join(tables)


def _shape(value: Value) -> dict[str, object]:
    keys: dict[str, object] = {"name": value.name}
    if value.summary:
        keys["summary"] = value.summary
    keys["type"] = value.kind or mark("write number, integer, boolean or string")
    if value.unit and value.kind in (None, "number", "integer", "array"):
        keys["unit"] = value.unit
    elif value.kind in (None, "number", "array") or value.kind == "integer" and value.unit_hint:
        advice = "write its UCUM unit, such as 'V', or '1' for none"
        hint = f"the driver says {value.unit_hint}" if value.unit_hint else ""
        keys["unit"] = _mark_for_number(value, advice, hint)
    return keys


def _mark_for_number(value: Value, advice: str, hint: str = "") -> str:
    otherwise = "" if value.kind else "remove it if this is no number"
    return mark("; ".join(filter(None, [advice, otherwise, hint])))


def _guards(value: Value, heading: Heading) -> dict[str, object]:
    source = {
        "source": "upstream_code",
        "ref": f"{heading.library}-{heading.version}/{heading.title}",
    }
    if value.kind == "boolean" or value.kind == "string" and not _has_plain_choices(value):
        return {}
    if value.choices:
        return {"limit": {"allowed": value.choices} | source}
    if value.range:
        return {"limit": {"min": value.range[0], "max": value.range[1]} | source}
    advice = "write { min = …, max = … }"
    return {"limit": _mark_for_number(value, advice, value.range_hint)}


def _has_plain_choices(value: Value) -> bool:
    choices = value.choices or []
    is_plain = all(isinstance(it, str) and _PLAIN_TEXT.fullmatch(it) for it in choices)
    return is_plain and 0 < len(choices) <= MAX_ENTRIES


def _words(value: Value) -> dict[str, object]:
    """For choices that a caller's free text could not be, such as "2 wire" or the number 5."""
    if value.kind != "string" or not value.choices or _has_plain_choices(value):
        return {}
    return {"wire.words": {_word(it): it for it in value.choices if it != ""}}


def _word(choice: Scalar) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)


def _readback(value: Value) -> dict[str, object]:
    if value.kind not in (None, "number") or value.choices:
        return {"timeout_ms": _READBACK_MS}
    advice = "write how far the value that is read back may be from the one that was set"
    return {"tolerance": _mark_for_number(value, advice), "timeout_ms": _READBACK_MS}


def _input_readback(value: Value, values: list[Value]) -> object:
    names = [it.name for it in values if it.kind in (None, value.kind) or value.kind is None]
    if value.shown_by in names:
        return {"state_field": value.shown_by} | _readback(value)
    candidates = f" (here: {', '.join(names)})" if names else ""
    return mark(
        "write { state_field = '…', tolerance = …, timeout_ms = … } with the property that shows "
        f"its effect; if none does, remove this line, and receipts say `unverifiable`{candidates}"
    )


def _commands(names: Sequence[str]) -> str:
    listed = ", ".join(map(_toml, names))
    lines = textwrap.wrap(listed, 106, break_long_words=False, break_on_hyphens=False)
    head = ["# The names that `wire.set` and `wire.send` may have.", "[adapter.driver]"]
    return "\n".join([*head, "commands = [", *(f"    {it}" for it in lines), "]"])


def _left_out(selection: Selection) -> Iterator[str]:
    yield "# The driver also has these. To add some, wrap it again with --only."
    for member, why in selection.left_out[:_MAX_LISTED]:
        line = f"{member.path} ({_nature(member, why)})"
        yield "#   " + _printable(f"{line}: {member.summary}" if member.summary else line)[:160]
    if len(selection.left_out) > _MAX_LISTED:
        owners = dict.fromkeys(owner_of(it) for it, _ in selection.left_out[_MAX_LISTED:])
        yield _comment(f"And more, under: {', '.join(list(owners)[:MAX_ENTRIES])}")


def _nature(member: Member, why: str) -> str:
    if isinstance(member, Method):
        return why or "a method"
    return "; ".join(filter(None, ["read and write" if member.is_writable else "read", why]))


def _printable(text: str) -> str:
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def _comment(text: str) -> str:
    lines = textwrap.wrap(_printable(text), 110, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines)


def table(head: str, keys: Mapping[str, object]) -> str:
    return "\n".join([head, *(f"{key} = {_toml(value)}" for key, value in keys.items())])


def _toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{_key(key)} = {_toml(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    # TOML's strings, numbers and booleans are JSON's, but for this one character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml(key)
