"""Ids, and the short names by which a person means them."""

import difflib
import secrets
import time
from collections.abc import Collection

from .errors import DeviceError, RequestError, mistake
from .records import Json

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"


def new_ulid() -> str:
    """A fresh id for a command or a run: the time in milliseconds, and 80 random bits."""
    number = (time.time_ns() // 1_000_000) << 80 | secrets.randbits(80)
    return "".join(_CROCKFORD[number >> shift & 31] for shift in range(125, -1, -5))


def is_device_id(name: str) -> bool:
    """Whether a name needs no looking up."""
    if not isinstance(name, str):
        raise mistake(f"{name!r} is not a device's name", 'Give each by itself, as "b1/psu".')
    return name.startswith("mhs://")


def path_of(device_id: str) -> str:
    """`b1/psu` of `mhs://demo/b1/psu`."""
    return device_id.split("/", 3)[-1]


def endpoint_of(device_id: str) -> str:
    """`mhs://demo` of `mhs://demo/b1/psu`."""
    return "/".join(device_id.split("/")[:3])


def find_device(name: str, device_ids: Collection[str], where: str) -> str:
    """The one device with this id, this `bench/device` or this name."""
    found = [it for it in device_ids if name in (it, path_of(it), it.rpartition("/")[2])]
    if not found:
        remediation = _suggest(name, [path_of(it) for it in device_ids])
        raise DeviceError("MHS.DEVICE.UNKNOWN", f"{where} has no device {name!r}", remediation)
    if len(found) > 1:
        choices = ", ".join(map(path_of, found))
        raise mistake(f"{len(found)} devices are named {name!r}", f"Name one: {choices}.")
    return found[0]


def find_binding(manifest: Json, name: str, resource: str | None) -> Json:
    """The one binding called `cap.actuation.pump.v1`, `actuation.pump` or `pump`."""
    device = path_of(manifest["device_id"])
    if resource is not None:
        find_resource(manifest, resource)
    bound = [it for it in manifest["capabilities"] if resource in (None, it["resource"])]
    found = [it for it in bound if name in _spellings(it["capability_id"])]
    if not found:
        remediation = _suggest(name, [_spellings(it["capability_id"])[-1] for it in bound])
        message = f"{device} has no capability {name!r}"
        raise RequestError("MHS.CAPABILITY.NOT_BOUND", message, remediation)
    if len(found) > 1:
        choices = "; ".join(
            f"{it['capability_id']} with resource={it['resource']!r}" for it in found
        )
        raise mistake(f"{name!r} means several things on {device}", f"Name one: {choices}.")
    binding: Json = found[0]
    return binding


def find_resource(manifest: Json, name: str | None) -> str:
    """The resource of this name, or the device's only one."""
    device = path_of(manifest["device_id"])
    known: list[str] = [it["resource_id"] for it in manifest["resources"]]
    if name is None:
        if len(known) != 1:
            raise mistake(f"{device} has {len(known)} resources", f"Name one: {', '.join(known)}.")
        return known[0]
    if name not in known:
        message = f"{device} has no resource {name!r}"
        raise RequestError("MHS.RESOURCE.UNKNOWN", message, _suggest(name, known))
    return name


def find_field(manifest: Json, name: str, known: Collection[str]) -> str:
    """The name, if it is among those of a state, an input or an output."""
    if name not in known:
        message = f"{path_of(manifest['device_id'])} has no field {name!r} there"
        raise RequestError("MHS.RESOURCE.FIELD_UNKNOWN", message, _suggest(name, list(known)))
    return name


def is_capability_id(name: str) -> bool:
    """Whether a name needs no looking up."""
    return str(name).startswith(("cap.", "x-cap.")) or "*" in str(name)


def find_capability(name: str, capability_ids: Collection[str]) -> str:
    """The one class called `actuation.pump` or `pump`."""
    found = sorted(it for it in capability_ids if name in _spellings(it))
    if not found:
        remediation = _suggest(name, sorted({_spellings(it)[-1] for it in capability_ids}))
        message = f"no device has a capability {name!r}"
        raise RequestError("MHS.CAPABILITY.UNKNOWN", message, remediation)
    if len(found) > 1:
        raise mistake(f"{name!r} means several things", f"Name one: {', '.join(found)}.")
    return found[0]


def _spellings(capability_id: str) -> tuple[str, str, str]:
    words = capability_id.split(".")[1:-1]
    return capability_id, ".".join(words), words[-1]


def _suggest(name: str, known: list[str]) -> str:
    if near := difflib.get_close_matches(str(name), known, n=1, cutoff=0.75):
        return f"Did you mean {near[0]!r}?"
    more = ", and more" if len(known) > 20 else ""
    return f"It has: {', '.join(known[:20]) or 'none'}{more}."
