"""The facility's record, page by page, and the artifacts that it names."""

import hashlib
from collections.abc import Iterator
from urllib.parse import quote, urlencode

from .errors import MhsError, nonsense
from .records import Json, Receipt
from .transport import BULK_PATIENCE_S, Transport


def export(transport: Transport, query: Json, *, partial: bool) -> Iterator[Receipt]:
    """Oldest first, with one page in memory."""
    while True:
        page = transport.call("mhs.evidence.export", query, BULK_PATIENCE_S)
        yield from map(Receipt.of, page["receipts"])
        if not page["x-fabric"]["more"]:
            return None if partial else _check_whole(page["x-fabric"])
        last = page["receipts"][-1]["receipt_id"] if page["receipts"] else None
        if last in (None, query.get("since_receipt")):
            raise nonsense("a page of evidence says that more follows, but brings nothing new")
        query = query | {"since_receipt": last}


def search(transport: Transport, query: Json, *, partial: bool) -> Iterator[Receipt]:
    """By falling `seq`, with one page in memory."""
    reach = None
    while True:
        page = transport.call("x-fabric.evidence.search", query, BULK_PATIENCE_S)
        # Only the first page asks the benches and the leader.
        reach = reach or {name: page.get(name) for name in ("pending", "stale")}
        yield from map(Receipt.of, page["receipts"])
        cursor = page.get("cursor")
        if cursor is None:
            return None if partial else _check_whole(reach)
        if "cursor" in query and cursor >= query["cursor"]:
            raise nonsense("a page of a search says that more follows, but gets no further")
        query = query | {"cursor": cursor}


def artifact(transport: Transport, device_id: str, digest: str) -> bytes:
    """Its bytes, once they match the digest."""
    path = f"/mhs/v1/artifacts/{quote(digest, safe=':')}?{urlencode({'device_id': device_id})}"
    content = transport.read(lambda member: member.fetch(path, BULK_PATIENCE_S))
    if f"sha256:{hashlib.sha256(content).hexdigest()}" != digest:
        raise MhsError(
            "MHS.EVIDENCE.CHAIN_BROKEN",
            f"the {len(content)} bytes that came are not {digest}",
            "Fetch it again. If that fails too, treat the stored copy as damaged.",
            details={"reason": "artifact_digest_mismatch"},
        )
    return content


def _check_whole(notes: Json) -> None:
    if pending := notes.get("pending"):
        reason, why = "pending", f"{', '.join(pending)} could not be asked"
    elif notes.get("stale"):
        reason, why = "stale", "the member has no leader to catch up with"
    else:
        return
    raise MhsError(
        "MHS.EVIDENCE.TRUNCATED",
        f"the newest receipts may be missing: {why}",
        "Try again when the facility is whole, or pass partial=True if a part will do.",
        details={"reason": reason, "pending": pending or []},
    )
