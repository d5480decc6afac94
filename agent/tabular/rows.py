"""A table row, with lenient parsers for its cells."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Literal, TypeVar

from cadcore.errors import InputError

DateOrder = Literal["dmy", "mdy"]
T = TypeVar("T")

_NULL_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "unknown"}
_MAX_CHOICES_SHOWN = 9
_BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "y"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "n"), False),
}
SEXES: dict[str, Literal["female", "male"]] = {
    "f": "female",
    "female": "female",
    "m": "male",
    "male": "male",
}


_NUMERIC_DATE = re.compile(r"(\d{1,2})[./ -]+(\d{1,2})[./ -]+\d{4}")


class CellError(InputError):
    """An invalid value in `column`. `line` is None for a field of a web form."""

    def __init__(self, line: int | None, column: str, problem: str) -> None:
        prefix = "" if line is None else f"line {line}: "
        super().__init__(f"{prefix}`{column}` {problem}")
        self.column = column


class AmbiguousDateError(CellError):
    """A date cell is valid both day first and month first."""


def infer_date_order(text: str) -> DateOrder | None:
    """Return the order that a numeric date implies, since a day over 12 cannot be a month."""
    if (parts := _NUMERIC_DATE.match(text)) is None:
        return None
    return "dmy" if int(parts[1]) > 12 else "mdy" if int(parts[2]) > 12 else None


class TextFields:
    """Parsers for named text values: the cells of a row, or the fields of a web form."""

    __slots__ = ()

    cells: Mapping[str, str]
    date_order: DateOrder | None
    # For each date column, the order inferred from its cells. Used if `date_order` is None.
    inferred_date_orders: Mapping[str, DateOrder]

    def make_error(
        self, column: str, problem: str, error_type: type[CellError] = CellError
    ) -> CellError:
        """Return an error that names `column`."""
        return error_type(None, column, problem)

    def get_text(self, column: str) -> str:
        """Return the cell's text, which is empty if the column is absent."""
        return self.cells.get(column, "")

    def require_text(self, column: str) -> str:
        """Return the cell's text, or raise CellError if it is empty."""
        if not self.get_text(column):
            raise self.make_error(column, "is empty")
        return self.get_text(column)

    def has_value(self, column: str) -> bool:
        """Return whether the cell is neither empty nor a null marker such as "n/a"."""
        return self.get_text(column).lower() not in _NULL_VALUES

    def parse_number(
        self, column: str, minimum: float = -math.inf, maximum: float = math.inf
    ) -> float | None:
        """Parse a number from `minimum` to `maximum`, or return None for a null cell.

        No quantity here reaches a thousand with grouped digits, so a comma is a decimal separator.
        """
        if (text := self.cells.get(column, "")).lower() in _NULL_VALUES:
            return None
        try:
            value = float(text.replace(",", ".").replace("\u2212", "-"))
        except ValueError:
            raise self.make_error(
                column, f"is {self.get_text(column)!r}, which is not a number"
            ) from None
        if not (math.isfinite(value) and minimum <= value <= maximum):
            raise self.make_error(
                column, f"is {self.get_text(column)}; it must be from {minimum:g} to {maximum:g}"
            )
        return value

    def parse_choice(self, column: str, choices: Mapping[str, T]) -> T | None:
        """Look up the lower-cased cell in `choices`, or return None for a null cell."""
        if (text := self.cells.get(column, "").lower()) in choices:
            return choices[text]
        if text in _NULL_VALUES:
            return None
        listed = ", ".join(list(choices)[:_MAX_CHOICES_SHOWN])
        raise self.make_error(column, f"is {self.get_text(column)!r}; use one of {listed}")

    def parse_bool(self, column: str) -> bool | None:
        """Parse a cell such as "yes" or "0", or return None for a null cell."""
        return self.parse_choice(column, _BOOLEANS)

    def parse_date(self, column: str) -> date | None:
        """Parse a complete date with a four-digit year, or return None for a null cell."""
        from dateutil import parser

        text = self.get_text(column)
        if not self.has_value(column):
            return None
        if not re.search(r"\d{4}", text) or (text.isdecimal() and len(text) != 8):
            raise self.make_error(column, f"is {text!r}; write a date with a four-digit year")
        order = self.date_order or self.inferred_date_orders.get(column)
        if order and infer_date_order(text) not in (None, order):
            first = "day" if order == "dmy" else "month"
            raise self.make_error(
                column, f"is {text!r}, but this table's dates have the {first} first"
            )
        year_first = bool(re.match(r"\d{4}", text))
        orders = [False] if year_first else [order == "dmy"] if order else [True, False]
        try:
            # Two different defaults expose a date that lacks its day or month.
            dates = {
                parser.parse(
                    text, default=datetime(2000, n, n), dayfirst=day_first, ignoretz=True
                ).date()
                for day_first in orders
                for n in (1, 3)
            }
        except (ValueError, OverflowError):
            raise self.make_error(column, f"is {text!r}, which is not a date") from None
        if len(dates) == 1:
            return dates.pop()
        if len(orders) == 1 or len(dates) > 2:
            raise self.make_error(column, f"is {text!r}, which is not a whole date")
        problem = f"is {text!r}; say whether the day or the month comes first"
        raise self.make_error(column, problem, AmbiguousDateError)


@dataclass(frozen=True, slots=True)
class Row(TextFields):
    """The cells of a table's row, by column name. `line` is its number in the file, from 1."""

    line: int
    cells: Mapping[str, str]
    date_order: DateOrder | None = None
    inferred_date_orders: Mapping[str, DateOrder] = field(default_factory=dict)

    def make_error(
        self, column: str, problem: str, error_type: type[CellError] = CellError
    ) -> CellError:
        """Return an error that names this row's line and `column`."""
        return error_type(self.line, column, problem)
