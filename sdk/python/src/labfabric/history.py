"""The history of readings."""

import importlib
import warnings

from .data import DataFrame
from .errors import mistake
from .records import Json
from .transport import Transport

_DEADLINE_MS = 60_000
_SAMPLE_COLUMNS = ["at", "value", "quality"]
_BUCKET_COLUMNS = ["at", "min", "mean", "max", "count", "gaps", "covered_ms"]


def fetch(transport: Transport, query: Json) -> Json:
    """The answers to all of a query's pages, as one."""
    query = {**query, "deadline_ms": _DEADLINE_MS}
    whole = page = transport.call("x-fabric.history.query", query)
    while "next" in page:
        query["since"] = page.pop("next")
        page = transport.call("x-fabric.history.query", query)
        if page["samples"] and page.get("unit") != whole.get("unit"):
            message = f"the field's unit changes at about {query['since']}"
            raise mistake(message, "Ask for a time with one unit.")
        whole["samples"] += page["samples"]
        whole["incomplete"] = sorted({*whole.get("incomplete", []), *page.get("incomplete", [])})
    return whole


def frame(transport: Transport, query: Json) -> DataFrame:
    try:
        pandas = importlib.import_module("pandas")
    except ImportError:
        raise mistake("a DataFrame needs pandas", "Run `pip install pandas`.") from None
    history = fetch(transport, query)
    if query["points"] is None:
        table = pandas.DataFrame(history["samples"], columns=_SAMPLE_COLUMNS)
        if not any(isinstance(it["value"], str | bool) for it in history["samples"]):
            table = table.astype({"value": float})
    else:
        table = pandas.DataFrame(history.get("buckets", []), columns=_BUCKET_COLUMNS)
        table = table.astype({"min": float, "mean": float, "max": float})
    table.index = pandas.DatetimeIndex(pandas.to_datetime(table.pop("at"), utc=True))
    table.attrs = {name: history.get(name) for name in ("device_id", "resource", "field", "unit")}
    table.attrs["incomplete"] = history.get("incomplete", [])
    for why in table.attrs["incomplete"]:
        warnings.warn(f"the history is incomplete: {why}", stacklevel=3)
    return table
