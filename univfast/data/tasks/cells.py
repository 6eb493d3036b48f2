"""One spelling for the numbers, truth values and lists that tools write in many."""

import ast
import json
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from typing import Any

# What pandas, R, SQL and spreadsheets write where there is no number.
NOT_A_NUMBER = frozenset(
    ("nan", "na", "n/a", "<na>", "null", "\\n", "inf", "-inf", "infinity", "-infinity")
) | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
TRUTH = {"true": 1, "false": 0, "yes": 1, "no": 0}
NUMBER = re.compile(r"[+-]?(\d+\.?|\d*[.,]\d+)(e[+-]?\d+)?( ?%)?", re.IGNORECASE)

_WHOLE = re.compile(r"\+?(-?\d+)(\.0*|,00?)?")
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][+-]\d+")  # As `numpy.savetxt` writes every number.
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_ENTRY = re.compile(rf"({_QUOTED.pattern}): *([^,]*)")
_CONSTRUCTOR = re.compile(r"(?:array|tensor)\((\[.*\])(?:,\s*dtype=[^()]*)?\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)|np\.(True|False)_")


def as_text(cell: Any) -> str:
    """A missing value is empty, and a whole number has no fraction."""
    if isinstance(cell, str):
        return cell.strip()
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)


def bare(name: str) -> str:
    """The name without letter case, spaces and underscores."""
    return re.sub(r"[\s_:.#-]", "", name.lower())


def plain_number(text: str) -> str:
    """`1` for `1.0`, `1,0` and `+1`. Leading zeros stay, as codes have them."""
    if _EXPONENT.fullmatch(text):
        return as_text(float(text))
    return unicodedata.normalize("NFKC", whole[1]) if (whole := _WHOLE.fullmatch(text)) else text


def plain_spellings(texts: Collection[str]) -> dict[str, str]:
    """The spelling of each of a column's values. Only numbers and truth values change."""
    given = [text for text in texts if text and text.lower() not in NOT_A_NUMBER]
    if len(given) > 1 and all(map(NUMBER.fullmatch, given)):
        return dict.fromkeys(texts, "") | {text: plain_number(text) for text in given}
    if {text.lower() for text in given} == {"true", "false"}:
        first = {text.lower(): text for text in reversed(given)}
        return {text: first.get(text.lower(), "") for text in texts}
    return {text: text for text in texts}


def as_flag(text: str) -> int | None:
    """1, 0 or -1 in any spelling, or None for anything else."""
    return {"1": 1, "0": 0, "-1": -1, **TRUTH}.get(plain_number(text).lower())


def parse_list(text: str) -> tuple[str, ...] | None:
    """The items of a list, tuple, set or array as Python, NumPy or JSON prints it.

    A dictionary of 0 and 1 lists the keys of its ones.
    """
    if call := _CONSTRUCTOR.fullmatch(text):
        text = call[1]
    if text in ("set()", "()", "{}"):
        return ()
    brackets, inside = text[:1] + text[-1:], text[1:-1].strip()
    if brackets not in ("[]", "()", "{}"):
        return None
    if _ENTRY.match(inside):
        flags = {_unquote(key): as_flag(value.strip()) for key, value in _ENTRY.findall(inside)}
        return (
            tuple(k for k, flag in flags.items() if flag) if {*flags.values()} <= {0, 1} else None
        )
    if inside.startswith(("'", '"', "np.str_(")):
        return tuple(_unquote(item).strip() for item in _QUOTED.findall(inside))
    if brackets == "()" and "," not in inside:
        return None
    inside = _NUMPY_SCALAR.sub(r"\1\2", inside)
    words = inside.split()
    spaced = all(NUMBER.fullmatch(w) or w.lower() in (*TRUTH, "nan", "...") for w in words)
    items = words if spaced and "," not in inside else inside.split(",")
    return tuple(item.strip() for item in items if item.strip())


def _unquote(item: str) -> str:
    if "\\" in item:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(item)
    return item[1:-1]
