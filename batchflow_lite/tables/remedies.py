"""Which option would mend a value that is not a number."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter

from batchflow_lite.tables.options import ReadOptions

MOST_LISTED = 8


def remedy_for(
    value: str, row: int, is_first_row: bool, strangers: list[str], counts: Counter[str], options: ReadOptions
) -> str:
    """Advice for a column's first bad value. `strangers` are the first few different ones."""
    if is_first_row and counts["not number"] <= 2 and not re.match(r"\W*\d", value):
        return f"If this row holds units, give skip_rows=[{row}]; if it is the header, skip={row - 1}."
    if hints := _number_options(value, options, sure_of_decimal=bool(counts["decimal comma"])):
        is_partial = "strip" in hints[0] and counts["number"]
        return f"{'If the whole column is in that unit, give' if is_partial else 'Give'} {' and '.join(hints)}."
    if len(strangers) > MOST_LISTED or counts["not number"] > MOST_LISTED + counts["filled"] // 4:
        return "The column mixes numbers and text."
    return f"Mend it, count it as missing with missing={strangers}, or leave its row out with skip_rows=[{row}]."


def _number_options(value: str, options: ReadOptions, sure_of_decimal: bool) -> list[str]:
    """The options under which a value would be a number. Brackets and the like mean something, and stay."""
    signs = "".join(dict.fromkeys(each for each in value if each == "%" or unicodedata.category(each) == "Sc"))
    bare = value.strip(signs + " ")
    hints = [f"strip={signs!r}"] if set(signs) - set(options.strip) else []
    if re.fullmatch(r"-?\d+(\.\d+)?", bare) and (options.decimal_mark == "." or "." not in bare):
        return hints
    if (
        re.fullmatch(r"-?\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?", bare)
        and not sure_of_decimal
        and options.decimal_mark == "."
    ):
        return [*hints, "thousands=','" if "." in bare else "thousands=',' (or decimal=',' for a fraction)"]
    if re.fullmatch(r"-?([1-9]\d{0,2}([.\s']\d{3})+|\d+)(,\d+)?", bare) and options.thousands != ",":
        hints += ["decimal=','"] * ("," in bare and options.decimal != ",")
        return hints + [f"thousands={mark!r}" for mark in set(re.findall(r"[.\s']", bare))]
    return []
