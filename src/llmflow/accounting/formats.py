"""A report as text. Only here does a cost stop being an integer."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from decimal import ROUND_HALF_UP, Decimal
from functools import partial

import msgspec

from llmflow.accounting.report import Report
from llmflow.errors import Refusal
from llmflow.store.totals import Spend
from llmflow.usage.cost import NANO

_FIGURES = tuple("gpu_hours" if name == "cost" else name for name in Spend._fields)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIX_DECIMALS = Decimal("0.000001")


@dataclass(frozen=True)
class Format:
    content_type: str
    render: Callable[[Report], bytes]


def _table(report: Report, separator: str) -> bytes:
    period = _time(report.query.start), _time(report.query.end)
    lines = [separator.join(("from", "to", *report.query.group_by, *_FIGURES))]
    for group, spend in report.rows:
        *counts, cost, estimated = spend
        hours = (Decimal(cost) / NANO).quantize(_SIX_DECIMALS, ROUND_HALF_UP)
        cells = (_cell(value, separator) for value in group)
        lines.append(separator.join((*period, *cells, *map(str, counts), f"{hours:f}", str(estimated))))
    return "".join(f"{line}\n" for line in lines).encode()


def _cell(text: str, separator: str) -> str:
    if text.startswith(_FORMULA_STARTS):  # a spreadsheet would run it
        text = f"'{text}"
    # Not the `csv` module: with LF line ends, it leaves a CR unquoted before Python 3.13.
    if text.startswith(" ") or any(special in text for special in (separator, '"', "\n", "\r")):
        return '"' + text.replace('"', '""') + '"'
    return text


def _json(report: Report) -> bytes:
    query = report.query
    rows = [
        {name: value for name, value in zip(query.group_by, group, strict=True) if value}
        | dict(zip(_FIGURES, spend, strict=True))
        | {"gpu_hours": msgspec.Raw(f"{Decimal(spend.cost) / NANO:f}")}  # a float would round a large sum
        for group, spend in report.rows
    ]
    document = {
        "from": _time(query.start),
        "to": _time(query.end),
        "group_by": query.group_by,
        "unit": "gpu_hours",
        "rows": rows,
    }
    return msgspec.json.encode(document) + b"\n"


def _time(time: datetime) -> str:
    return time.isoformat().replace("+00:00", "Z")


_FORMATS = {
    "csv": Format("text/csv; charset=utf-8", partial(_table, separator=",")),
    "parsable2": Format("text/csv; charset=utf-8", partial(_table, separator="|")),
    "json": Format("application/json", _json),
}


def format_named(name: str) -> Format:
    if name not in _FORMATS:
        raise Refusal(400, f"unknown format {name!r}: choose from {', '.join(_FORMATS)}")
    return _FORMATS[name]
