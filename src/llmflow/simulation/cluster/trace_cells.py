"""Numbers and times as spreadsheets spell them. Each reader keeps what the rest of its column must settle."""

import re
from datetime import UTC, datetime

from llmflow.simulation.cluster.trace_rows import Unreadable

_GROUPED = re.compile(r"\d{1,3}([,.'\u2019\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
_DECIMAL = re.compile(r"\+?\d{1,18}(?:[.,]\d+)?")
_EXPONENT = re.compile(r"\d[.,](\d{1,17})E\+?(\d\d?)", re.IGNORECASE)
_GROUPED_OR_DECIMAL = re.compile(r"\d{1,3}[.,]000")
_LOCAL_TIME = re.compile(
    r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4}),?[\sT]+(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)\s*(?:([ap])\.?m\.?|UTC|Z)?",
    re.IGNORECASE,
)
_HAS_SECONDS = re.compile(r"\d:\d\d:\d\d")
_TIME_FORMAT = "a time like 2023-11-16 18:15:46.680"


class Numbers:
    def __init__(self, column: str, *, whole: bool = True) -> None:
        self._column = column
        self._whole = whole
        self._doubt: Unreadable | None = None
        self._has_no_decimals = False

    def read(self, text: str, line: int) -> float:
        if text.isdecimal() and len(text) < 19:
            self._has_no_decimals = True
            return int(text)
        if grouped := _GROUPED.fullmatch(text):
            if _GROUPED_OR_DECIMAL.fullmatch(text) or (grouped[1] in ".," and not self._whole):
                cause = f"{self._column} {text!r} may have thousands or decimals; write plain whole numbers"
                self._doubt = self._doubt or Unreadable(cause, line)
            else:
                self._has_no_decimals = True
            return float(text.replace(grouped[1], "").replace(",", "."))
        if (exponent := _EXPONENT.fullmatch(text)) and len(exponent[1]) < int(exponent[2]):
            raise Unreadable(f"{self._column} {text!r} has lost digits; use the original file", line)
        if exponent or _DECIMAL.fullmatch(text):
            number = float(text.replace(",", "."))
            if number.is_integer() or not self._whole:
                return number
        raise Unreadable(f"{self._column} must be a whole number, 0 or more, not {text[:40]!r}", line)

    def check(self) -> None:
        if self._doubt and not self._has_no_decimals:
            raise self._doubt


class Times:
    """Reads Unix seconds. Only differences matter, so a time without a zone may as well be UTC."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._doubt: Unreadable | None = None
        self._dates: set[tuple[int, int, int]] = set()

    def read(self, text: str, line: int) -> float:
        if not _HAS_SECONDS.search(text):
            hint = "a spreadsheet may have cut it short, so use the original file"
            raise Unreadable(f"{self._column} must be {_TIME_FORMAT}, not {text[:40]!r}; {hint}", line)
        try:
            time = datetime.fromisoformat(text)
        except ValueError:
            return self._local(text, line)
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()

    def check(self) -> None:
        """Whether 01/02 is in January makes no difference to a trace of a single day."""
        if self._doubt and len(self._dates) > 1:
            raise self._doubt

    def _local(self, text: str, line: int) -> float:
        wrong = Unreadable(f"{self._column} must be {_TIME_FORMAT}, not {text[:40]!r}", line)
        if not (match := _LOCAL_TIME.fullmatch(text)):
            raise wrong
        year, month, day, hour, minute = map(int, match.groups()[:5])
        if len(match[1]) < 4:
            day, year = year, day if day > 99 else 2000 + day
            if month > 12:
                day, month = month, day
            elif day <= 12 and day != month:
                cause = f"{self._column} {text!r} may have the day or the month first; write {_TIME_FORMAT}"
                self._doubt = self._doubt or Unreadable(cause, line)
        self._dates.add((year, month, day))
        if match[7]:
            hour = hour % 12 + (12 if match[7].lower() == "p" else 0)
        try:
            start = datetime(year, month, day, hour, minute, tzinfo=UTC)
        except ValueError:
            raise wrong from None
        return start.timestamp() + float(match[6].replace(",", "."))
