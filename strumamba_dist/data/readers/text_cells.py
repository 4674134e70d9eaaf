"""Split a line of a text table into cells, and read a number as people write it."""

import csv
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from strumamba_dist.common.errors import UserError

_CELL_ERROR = r"N/A|DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?"  # a spreadsheet's, after its "#"
COMMENT = re.compile(rf'\s*"?(?:#(?!{_CELL_ERROR})|//|%)+')

_TRAILING_COMMENT = re.compile(rf"\s(?:#(?!{_CELL_ERROR})|//).*")
_GROUP_MARKS = " '’\u00a0\u202f"
_NUMBER = re.compile(
    rf"[-+−]?(?:(?:[0-9]+(?:[.,{_GROUP_MARKS}][0-9]{{3}})*(?:[.,][0-9]*)?|[.,][0-9]+)"
    r"(?:[ed][-+−]?[0-9]+)?(?<!,)|nan|inf|infinity)",
    re.IGNORECASE,
)
_MISSING = re.compile(
    rf"|-+|—|–|n/?a|null|none|#(?:{_CELL_ERROR})|[-+]?(?:nan\(\w*\)|1\.#(?:[qs]nan|ind|inf)0*)",
    re.IGNORECASE,
)
_AMBIGUOUS = re.compile(r"[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = {
    decimal: re.compile(
        rf"[-+]?[1-9][0-9]{{0,2}}(?:[{other}{_GROUP_MARKS}][0-9]{{3}})+(?:[{decimal}][0-9]*)?"
    )
    for decimal, other in (".,", ",.")
}
_TO_PYTHON = str.maketrans("−dD", "-ee")


def split(line: str, delimiter: str | None) -> list[str]:
    """Cells without quotes and blanks. A delimiter of None is any run of blanks."""
    if '"' in line:
        text = line if delimiter else " ".join(line.split())
        cells = next(csv.reader([text], delimiter=delimiter or " ", skipinitialspace=True))
    else:
        cells = _TRAILING_COMMENT.sub("", line).split(delimiter)
    return [cell.strip() for cell in cells]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_text(cell: str) -> bool:
    return not is_number(cell) and not _MISSING.fullmatch(cell)


def count_of(cells: list[str]) -> int | None:
    """The number on a count line; None for any other line."""
    if cells and cells[0].isascii() and cells[0].isdigit() and not any(cells[1:]):
        return int(cells[0])
    return None


class Notation(NamedTuple):
    """The decimal mark, and whether the other mark is known to group thousands."""

    decimal: str = "."
    grouped: bool = False

    def number(self, cell: str) -> float:
        """NaN for a missing value; raises ValueError for anything else that is no number."""
        if not is_number(cell):
            if _MISSING.fullmatch(cell):
                return math.nan
            raise ValueError(f"{cell[:30]!r} is not a number")
        plain = cell.translate(_TO_PYTHON)
        other = "," if self.decimal == "." else "."
        if _GROUPED[self.decimal].fullmatch(plain) and (
            self.grouped or not _AMBIGUOUS.fullmatch(cell)
        ):
            plain = re.sub(f"[{other}{_GROUP_MARKS}]", "", plain)
        if other in plain:
            raise ValueError(
                f"{cell[:30]!r} does not fit the decimal mark {self.decimal!r}; use one mark "
                "throughout, or state it with the option decimal"
            )
        return float(plain.replace(",", "."))


def find_notation(numbers: Iterable[str], delimiter: str | None) -> Notation:
    """From the numbers themselves: `0,5` and `1.234,5` are clear, `1,234` is not."""
    decimal, grouped, unclear = None, False, {}
    for number in numbers:
        marks = re.findall("[.,]", number)
        if _AMBIGUOUS.fullmatch(number):
            unclear[marks[0]] = number
        elif len(marks) > 1:
            repeated = marks[-1] == marks[0]
            decimal, grouped = decimal or ("." if (marks[-1] == ".") != repeated else ","), True
        elif marks:
            decimal = decimal or marks[0]
    if decimal is None and "," in unclear:
        # Spreadsheets write semicolons where the decimal mark is a comma.
        if delimiter != ";":
            raise UserError(
                f"{unclear[',']!r} may have a decimal comma or a thousands separator; set the "
                "option decimal to ',' or '.'"
            )
        decimal = ","
    return Notation(decimal or ".", grouped)
