"""Numbers as spreadsheets show them: 0,8 and 80% and 4/5 and (€1.200,50)."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache

CURRENCY = re.compile(r"[$€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY")
# Excel saves booleans in the language of its user interface.
_TRUE = "true t yes y 1 1.0 1,0 1.00 1,00 x ✓ wahr ja vrai oui verdadero verdadeiro vero sí si"
_FALSE = "false f no n 0 0.0 0,0 0.00 0,00 - falsch nein faux non falso"
FLAGS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(["", *_FALSE.split()], False)
_MINUS_SIGNS = str.maketrans("−–", "--")
_SPACED_GROUP = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
# The mark may separate thousands or decimals. A probability has thousands only in a fraction.
_AMBIGUOUS = re.compile(r"(.*/)?[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*(/.*)?")


def infer_decimal_marks(
    probabilities: list[str], rewards: list[str], separator: str
) -> tuple[str, str]:
    """The decimal mark of each column: "." or ",", or empty where the file does not show it."""
    reward_mark = _find_decimal_mark(cell for cell in rewards if not _AMBIGUOUS.fullmatch(cell))
    mark = _find_decimal_mark(cell for cell in probabilities if "/" not in cell) or reward_mark
    if not mark and separator == "," and "," not in "".join(probabilities + rewards):
        mark = "."
    # Money seldom has three decimals, so only another reward is evidence that 1.200 € does.
    if not reward_mark and any(mark in cell and CURRENCY.search(cell) for cell in rewards):
        return mark, ""
    return mark, mark


def _find_decimal_mark(cells: Iterable[str]) -> str:
    """The decimal mark of the first number with a "." or ",". A repeated one groups thousands."""
    for cell in cells:
        if marks := re.findall(r"[.,]", cell.partition("/")[0]):
            return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")
    return ""


@lru_cache(maxsize=4096)
def parse_number(name: str, cell: str, mark: str) -> float:
    """A finite number, or a ValueError that names the column and the cell."""
    if not mark and _AMBIGUOUS.fullmatch(cell):
        raise ValueError(
            f"{name} {cell!r} could be thousands or decimals: write it without a thousands "
            "separator, or with a fourth decimal"
        )
    text = CURRENCY.sub(" ", _SPACED_GROUP.sub("", cell.translate(_MINUS_SIGNS))).strip()
    if text == "-":  # Zero in Excel's accounting format.
        return 0.0
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    text, denominator = (text[:-1], "100") if text.endswith("%") else (text, "1")
    if "/" in text and denominator == "1":
        text, denominator = text.split("/", 1)
    try:
        value = _parse_decimal(text, mark or ".") / _parse_decimal(denominator, mark or ".")
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number such as 0{mark or '.'}25, not {cell!r}")
    return value


def _parse_decimal(text: str, mark: str) -> float:
    text, group = re.sub(r"^([+-])\s+", r"\1", text.strip()), "," if mark == "." else "."
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{mark}]\d*)?", text):
        text = text.replace(group, "")
    return math.nan if group in text else float(text.replace(mark, "."))
