"""Which of a driver's members a draft has."""

import difflib
import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

from .driver import Unusable
from .members import MAX_ENTRIES, NO_GETTER, ONLY_HELD, Member, Method, Value

_NAMEABLE = re.compile(r"(\w+\.)*[A-Za-z]\w{0,63}", re.ASCII)


@dataclass
class Selection:
    picked: list[Member]
    #: Each with the reason, unless it was just not asked for.
    left_out: list[tuple[Member, str]]
    #: A person named what is picked.
    is_chosen: bool

    def by_owner(self) -> dict[str, list[Member]]:
        """Each channel is a resource, so that a command reads back only its own."""
        owners: dict[str, list[Member]] = {}
        for member in self.picked:
            owners.setdefault(owner_of(member), []).append(member)
        return owners


def owner_of(member: Member) -> str:
    return member.path.rpartition(".")[0]


def select(members: list[Member], patterns: Sequence[str]) -> Selection:
    """With no patterns, what is harmless, up to as many as a person would go through."""
    by_path = {it.path: it for it in reversed(members) if _NAMEABLE.fullmatch(it.path)}
    members = [it for it in members if by_path.get(it.path) is it]
    if patterns:
        wanted = {it.path for pattern in patterns for it in _matches(pattern, members)}
    else:
        usual = [it.path for it in members if not it.caution and not _obstacle(it)]
        # Some instruments can only be told, and never asked.
        usual = usual or [it.path for it in members if it.caution in (NO_GETTER, ONLY_HELD)]
        wanted = set(usual[:MAX_ENTRIES])
    for method in (it for it in members if isinstance(it, Method) and it.path in wanted):
        needs = filter(None, [method.runs_while, *(it.shown_by for it in method.inputs)])
        wanted |= {method.path.removesuffix(method.name) + it for it in needs}
    left_out = [(it, _obstacle(it) or it.caution) for it in members if it.path not in wanted]
    selection = Selection([it for it in members if it.path in wanted], left_out, bool(patterns))
    _check_size(selection)
    return selection


def _obstacle(member: Member) -> str:
    return member.obstacle if isinstance(member, Method) else ""


def _matches(pattern: str, members: list[Member]) -> list[Member]:
    """What needs caution must be named in full."""
    for member in members:
        if member.path == pattern:
            if _obstacle(member):
                raise Unusable(f"`{pattern}` cannot be wrapped: {_obstacle(member)}")
            return [member]
    usual = (it for it in members if not it.caution and not _obstacle(it))
    if found := [it for it in usual if fnmatch.fnmatchcase(it.path, pattern)]:
        return found
    alike = [it.path for it in members if it.name == pattern][:3]
    alike = alike or difflib.get_close_matches(pattern, [it.path for it in members])
    advice = f"did you mean {' or '.join(alike)}?" if alike else "a draft without --only lists all"
    raise Unusable(f"the driver has no `{pattern}`; {advice}")


def _check_size(selection: Selection) -> None:
    owners = selection.by_owner()
    counts = [len(owners)]
    for members in owners.values():
        properties = sum(isinstance(it, Value) for it in members)
        counts += [properties, len(members) - properties]
    if max(counts) > MAX_ENTRIES and selection.is_chosen:
        raise Unusable(
            f"a profile has up to {MAX_ENTRIES} channels, each with up to {MAX_ENTRIES} properties; "
            "name fewer in --only"
        )
    if not selection.picked:
        names = ", ".join([it.path for it, _ in selection.left_out if not _obstacle(it)][:40])
        if names:
            raise Unusable(f"name what you need with --only; the driver has: {names}")
        raise Unusable("the driver has no property, and no method that takes only single values")
