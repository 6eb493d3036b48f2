"""The classes that a column's cells stand for, however they are spelt."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from univfast.data.tasks.cells import (
    NOT_A_NUMBER,
    NUMBER,
    as_flag,
    as_text,
    parse_list,
    plain_number,
    plain_spellings,
)
from univfast.data.tasks.examples import Label, clean_name
from univfast.data.tasks.labels.tags import Arity, split_tags

# Decimals are grades, such as 0.5 to 5 stars, only if there are few of them and they recur.
MOST_GRADES = 20
BLANK = 2  # Among flags of 1, 0 and -1.
# No list of class numbers has a sign, a padded second number, or one number twice.
_DECIMAL_COMMA = re.compile(r"-\d+,\d+|(0|[1-9]\d*),0\d+|(\d+),\2")
_QUANTITY = re.compile(
    rf"{NUMBER.pattern}( [^\d\s]{{1,3}})?", re.IGNORECASE
)  # With a unit, perhaps.

_Items = tuple[str, ...]


Labels = Sequence[Label | None]  # None for a row without a label.


def read_labels(
    cells: Sequence[Any], column: str, arity: Arity = "confirmed", names: Sequence[str] = ()
) -> Labels:
    """Read names, numbers, lists of either, or vectors of 0 and 1.

    Args:
        column: What messages call the cells.
        names: The classes that numbers, or the places in a vector, stand for.
    """
    first = next((cell for cell in cells if cell is not None), None)
    if isinstance(first, dict):
        flags = {key: [(cell or {}).get(key) for cell in cells] for key in first}
        return read_flag_columns(flags, column)
    keys = [tuple(cell) if isinstance(cell, list) else cell for cell in cells]
    try:
        counts = Counter(keys)
    except TypeError:
        raise ValueError(f"{column} holds nested values, not classes: {first!r:.60}") from None
    items = _items(counts, column, arity, names)
    lists = {key: cell for key, cell in items.items() if cell}
    if _are_vectors(list(lists.values()), column):
        labels = dict(zip(lists, _vectors(list(lists.values()), names), strict=True))
    else:
        labels = _listed(items, counts, column, names)
    return list(map(labels.get, keys))


def holds_lists(cells: Sequence[Any], labels: Labels) -> bool:
    """Whether the file itself stores lists of classes, and not one-hot vectors."""
    return any(
        isinstance(cell, list) and label is not None and len(cell) == len(label.classes)
        for cell, label in zip(cells, labels, strict=True)
    )


def as_flags(cells: Sequence[Any]) -> NDArray[np.int8] | None:
    """The column as numbers, if it holds nothing but 1, 0, -1 and blanks in some spelling."""
    flags: dict[Any, int] = {}
    for cell in cells:
        if isinstance(cell, list | dict):
            return None
        if cell not in flags:
            text = as_text(cell)
            flag = as_flag(text) if text and text.lower() not in NOT_A_NUMBER else BLANK
            if flag is None:
                return None
            flags[cell] = flag
    return np.fromiter(map(flags.__getitem__, cells), np.int8, len(cells))


def read_flag_columns(columns: Mapping[str, Sequence[Any]], source: str) -> Labels:
    """Read one column for each class."""
    flags = []
    for name, cells in columns.items():
        if (own := as_flags(cells)) is None:
            raise ValueError(f"{source}: as a class, {name!r} must hold only 1, 0, -1 and blanks")
        flags.append(own)
    return read_matrix(np.stack(flags, axis=1), list(columns))


def read_matrix(flags: NDArray[Any], names: Sequence[str]) -> Labels:
    """Beside 0, -1 is uncertain. A blank is 0, unless only whole rows are blank."""
    names = [clean_name(name.strip()) for name in names]
    blank = flags == BLANK
    written = ~blank.all(axis=1)
    has_zeros = (flags == 0).any() or blank[written].any()
    marks = np.where(blank | ((flags == -1) & ~has_zeros), 0, flags).astype(np.int8)
    marks[:, ~(marks == 1).any(axis=0)] = 0  # What is never certain is no class.
    known: dict[bytes, Label] = {}

    def label(row: NDArray[np.int8]) -> Label:
        if (key := row.tobytes()) not in known:
            present, uncertain = (
                sorted(names[c] for c in np.flatnonzero(row == v)) for v in (1, -1)
            )
            known[key] = Label(tuple(present), tuple(uncertain))
        return known[key]

    blank_is_zero = blank[written].any()
    rows = zip(marks, written, strict=True)
    return [label(row) if given or blank_is_zero else None for row, given in rows]


def _items(
    counts: Mapping[Any, int], column: str, arity: Arity, names: Sequence[str]
) -> dict[Any, _Items | None]:
    """What each different cell lists, as text."""
    lists = {key: tuple(map(as_text, key)) for key in counts if isinstance(key, tuple)}
    texts = {key: as_text(key) for key in counts if key not in lists}
    given = {text for text in texts.values() if text and text.lower() not in NOT_A_NUMBER}
    printed = {text: parse_list(text) for text in given}
    tuples = [items for text, items in printed.items() if text[0] == "(" and items is not None]
    if tuples and not lists and arity != "several":  # `(2, 5)` may well name one class.
        if len(set(map(len, tuples))) > 1:
            message = f"{column}: each tuple is one class; for several, name the column 'labels'"
            warnings.warn(message, stacklevel=2)
        return {key: (text,) if text else None for key, text in texts.items()}
    if lists or (given and None not in (printed[text] for text in given - {"-1"})):
        if any("..." in (cell or ()) for cell in printed.values()):
            raise ValueError(f"{column} holds arrays cut short with '...': save them as lists")
        for text in given:
            printed[text] = (text,) if printed[text] is None else printed[text]
        return {key: printed.get(text) for key, text in texts.items()} | lists

    # Decimals, and numbers that were never text, are one to a row.
    if all(map(_QUANTITY.fullmatch, given)) and (
        any("." in text for text in given)
        or _have_decimal_commas(given)
        or not any(isinstance(key, str) for key in counts)
    ):
        arity = "confirmed"
    parted: dict[str, _Items]
    if names and given <= set(names):
        parted = {text: (text,) if text else () for text in texts.values()}
    else:
        parted = split_tags(dict.fromkeys(texts.values()), arity, column)
    return {key: parted[t] or (() if arity == "several" else None) for key, t in texts.items()}


def _have_decimal_commas(numbers: Collection[str]) -> bool:
    """Whether `12,5` is a number here, and not the classes 12 and 5."""
    pairs = [number.split(",") for number in numbers if "," in number]
    tenths = len(pairs) > MOST_GRADES and all(len(after) == 1 for _, after in pairs)
    return (tenths and any(len(before) > 1 for before, _ in pairs)) or any(
        map(_DECIMAL_COMMA.fullmatch, numbers)
    )


def _are_vectors(lists: Sequence[_Items], column: str) -> bool:
    """Lists of class numbers could not all be alike in length, and hold only 0 and 1."""
    lists = [cell for cell in lists if cell != ("-1",)]
    lengths = set(map(len, lists))
    if max(lengths, default=0) < 2:
        return False
    values = list({item for cell in lists for item in cell})
    flags = as_flags(values) is not None
    if flags and len(lengths) == 1:
        return True
    repeating = [cell for cell in lists if len({*cell} - {"-1"}) < len(cell) - cell.count("-1")]
    alike = len(lengths) == 1 and all(map(NUMBER.fullmatch, values))
    if 2 * len(repeating) > len(lists) and (alike or (flags and min(lengths) > 2)):
        raise ValueError(
            f"{column}: [{', '.join(repeating[0]):.60}] is neither a list of different classes "
            "nor a vector, for vectors have one length and hold only 0 and 1"
        )
    return False


def _vectors(lists: Sequence[_Items], names: Sequence[str]) -> Labels:
    width = max(map(len, lists))
    flags = as_flags([item for cell in lists for item in (cell if cell[1:] else [""] * width)])
    assert flags is not None
    names = names if len(names) == width else [str(place) for place in range(width)]
    return read_matrix(flags.reshape(-1, width), names)


def _listed(
    items: Mapping[Any, _Items | None], counts: Mapping[Any, int], column: str, names: Sequence[str]
) -> dict[Any, Label | None]:
    uses: Counter[str] = Counter()
    for key, cell in items.items():
        for item in cell or ():
            uses[item] += counts[key]
    in_lists = any(cell and cell[1:] for cell in items.values())
    _refuse_measurements(uses, column, in_lists)
    spelling = plain_spellings(uses)
    if in_lists and "-2" not in spelling.values():  # -1 pads lists to one length.
        spelling = {item: "" if text == "-1" else text for item, text in spelling.items()}
    if names and all(re.fullmatch(r"(-?\d+)?", plain_number(text)) for text in spelling.values()):
        spelling = {item: _name(plain_number(t), names, column) for item, t in spelling.items()}
    spelling = {item: clean_name(text) for item, text in spelling.items()}

    def label(cell: _Items | None) -> Label | None:
        classes = {spelling[item] for item in cell or ()} - {""}
        # A lone -1 or NaN is a missing label, but a list of them is all padding.
        given = classes or (cell is not None and len(cell) != 1)
        return Label(tuple(sorted(classes))) if given else None

    return {key: label(cell) for key, cell in items.items()}


def _name(number: str, names: Sequence[str], column: str) -> str:
    if number in ("", "-1"):
        return ""
    if not 0 <= int(number) < len(names):
        raise ValueError(f"{column} has the class {number}, but only {len(names)} class names")
    return names[int(number)]


def _refuse_measurements(uses: Counter[str], column: str, in_lists: bool) -> None:
    numbers = [text for text in uses if _QUANTITY.fullmatch(text)]
    decimals = [text for text in numbers if re.search(r"[.,]|e-", plain_number(text))]
    if not decimals or 2 * len(numbers) <= len(uses):
        return
    many = len(numbers) > min(MOST_GRADES, sum(uses[text] for text in numbers) / 2)
    if many or in_lists:
        raise ValueError(
            f"{column} has {len(numbers)} different numbers, such as {decimals[0]}. These look "
            "like measurements, not classes, which are whole numbers or text: sort them into "
            "named ranges, or pick another column with --label"
        )
