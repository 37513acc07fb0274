"""A run's data: labels and order for its calls, and its table as a DataFrame."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from . import names
from .background import log
from .errors import MhsError, mistake, nonsense
from .records import Json
from .transport import BULK_PATIENCE_S, Transport

#: A number stands for its text.
Labels: TypeAlias = Mapping[str, str | int | float]
#: A `pandas.DataFrame`. The SDK itself needs no pandas.
DataFrame: TypeAlias = Any

#: Pages in a row that bring nothing. Each stands for a second or more of a member's work.
_MAX_EMPTY_PAGES = 3600
_DTYPES = {"boolean": "boolean", "integer": "int64", "number": "float64", "numbers": "object"}


class Turns:
    """Numbers a client's calls, so that its table has their order on any benches."""

    def __init__(self) -> None:
        self._client = names.new_ulid()
        self._numbers = itertools.count(1)

    def take(self) -> Json:
        return {"client": self._client, "number": next(self._numbers)}


def texts(labels: Labels | None) -> dict[str, Any]:
    """Labels as they go on the wire. The facility says what is wrong with them."""
    if not isinstance(labels, Mapping | None):
        raise mistake(f"the labels are a {type(labels).__name__}", 'Give a dict: {"run": "42"}.')
    # NumPy's numbers have `__float__` too.
    return {k: str(it) if hasattr(it, "__float__") else it for k, it in (labels or {}).items()}


def table(transport: Transport, query: Json, *, partial: bool) -> DataFrame:
    try:
        pandas = importlib.import_module("pandas")
    except ImportError:
        remediation = "Install it, or save the table with `labfabric data --out FILE`."
        raise mistake("a DataFrame needs pandas", remediation) from None
    columns: list[Json] = []
    rows: list[list[Any]] = []
    gaps: dict[str, None] = {}
    notes: dict[str, None] = {}
    for page in _pages(transport, "x-fabric.data.get", query, "rows"):
        if columns and page["columns"] and page["columns"] != columns:
            raise nonsense("a page of a table does not fit the table's columns")
        columns = columns or page["columns"]
        rows += page["rows"]
        gaps |= dict.fromkeys(page["gaps"])
        notes |= dict.fromkeys(page["notes"])
    if gaps and not partial:
        raise MhsError(
            "MHS.EVIDENCE.TRUNCATED",
            f"the table is not whole. {'. '.join(gaps)}",
            "Try again later, or pass partial=True if a part will do.",
            details={"gaps": list(gaps)},
        )

    series = {}
    for place, column in enumerate(columns):
        cells = [row[place] for row in rows]
        if column["kind"] == "time":
            series[column["name"]] = pandas.Series(pandas.to_datetime(cells, utc=True))
        else:
            series[column["name"]] = pandas.Series(cells, dtype=_DTYPES.get(column["kind"]))
    frame = pandas.DataFrame(series)
    units = {it["name"]: it["unit"] for it in columns if "unit" in it}
    frame.attrs = {"units": units, "gaps": list(gaps), "notes": list(notes)}
    return frame


def runs(transport: Transport, query: Json) -> list[Json]:
    found: dict[tuple[str, str], Json] = {}
    for page in _pages(transport, "x-fabric.data.list", query, "runs"):
        for gap in page["gaps"]:
            log.warning("%s.", gap)
        for run in page["runs"]:
            if (known := found.setdefault((run["key"], run["value"]), run)) is not run:
                known["first_at"] = min(known["first_at"], run["first_at"])
                known["last_at"] = max(known["last_at"], run["last_at"])
                known["receipts"] += run["receipts"]
    return list(found.values())


def _pages(transport: Transport, method: str, query: Json, content: str) -> Iterator[Json]:
    empty_pages = 0
    while empty_pages < _MAX_EMPTY_PAGES:
        page = transport.call(method, query, BULK_PATIENCE_S)
        yield page
        if page.get("cursor") is None:
            return
        empty_pages = 0 if page[content] else empty_pages + 1
        query = query | {"cursor": page["cursor"]}
    raise nonsense("the pages say that more follows, but bring nothing")
