"""The emergency stop. It goes to every address at once, so that none that hangs delays it."""

from functools import partial

from . import names
from .background import in_background
from .errors import MhsError
from .records import Json, Receipt
from .transport import Transport

_DEADLINE_MS = 5000


def estop(transport: Transport, reason: str, device: str | None) -> Receipt:
    """Waits for every address, and raises unless an answer confirms the whole stop."""
    params = {"reason": reason, "command_id": names.new_ulid(), "deadline_ms": _DEADLINE_MS}
    alone = [Transport([member], transport.connection) for member in transport.members]
    sends = [partial(_send, member, params, device) for member in alone]
    receipts: list[Receipt] = []
    failures: list[MhsError] = []
    for answer in [in_background(send) for send in sends]:
        try:
            receipts.append(answer.result())
        except MhsError as error:
            failures.append(error)

    # A bench's own endpoint cannot speak for the facility.
    whole = [it for it in receipts if device or names.path_of(it.device_id) == "control"]
    if confirmed := [it for it in whole if it.status == "completed"]:
        return confirmed[0]
    failures = [cause for it in whole or receipts if (cause := it.error)] + failures
    if not failures:
        return receipts[0]
    failure = failures[0]
    failure.add_note("The stop is NOT confirmed. Use the physical emergency stop.")
    raise failure


def _send(member: Transport, params: Json, device: str | None) -> Receipt:
    if device is not None and not names.is_device_id(device):
        listed = member.call("mhs.devices.list", {})["devices"]
        device = names.find_device(device, [it["device_id"] for it in listed], "the facility")
    return Receipt.of(member.call("mhs.safety.estop", params | {"device_id": device}))
