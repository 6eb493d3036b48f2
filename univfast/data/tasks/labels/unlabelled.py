"""Choose the rows that a task can use: test labels are often withheld, and some are no classes."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from univfast.data.tasks.cells import NOT_A_NUMBER, bare
from univfast.data.tasks.examples import (
    PLACEHOLDERS,
    Label,
    report_unlabelled_split,
    without_spare_split,
)
from univfast.data.tasks.labels.classes import MOST_GRADES, Labels

_WHOLE = re.compile(r"0|-?[1-9]\d*")  # Codes have leading zeros.
_MINUS_ONE = Label(("-1",))
# With fewer rows, a pattern in the labels may be chance.
_TELLING_ROWS = 10
_MEASURE = re.compile(r"(age|price|weight|height|length|year|count|score)s?(in)?(years|kg|cm|usd)?")

_Seen = Mapping[str, set[Label | None]]


def labelled_rows(
    labels: Labels, roles: Sequence[str], source: str, where: Callable[[int], str]
) -> Mapping[str, list[int]]:
    """The labelled rows of `train`, and of the split to test on. All training rows must be."""
    rows = defaultdict(list)
    for row, role in enumerate(roles):
        rows[role].append(row)
    if "train" not in rows:
        raise ValueError(f"{source} has no training images")
    seen = {role: {labels[row] for row in own} for role, own in rows.items()}
    if None in seen["train"]:
        row = next(row for row in rows["train"] if labels[row] is None)
        raise ValueError(
            f"{where(row)}: the label is empty. Where a training label is missing, fill it in or "
            "remove the row"
        )

    void = _meaning_no_label(seen)
    withheld = seen.get("test") == {_MINUS_ONE} and (
        "val" in rows or len(rows["test"]) >= _TELLING_ROWS
    )
    kept = {"train": rows["train"]}
    for role in ("test", "val"):
        if any(label and label.classes for label in seen.get(role, set()) - void):
            kept[role] = [row for row in rows[role] if labels[row] not in void]
    # One value throughout, beside real validation labels, is a dummy.
    if len(kept.get("test", ())) > 1 and len(seen["test"] - void) == 1:
        withheld |= len(seen.get("val", set()) - void) > 1
    if withheld:
        kept.pop("test", None)
    if lost := [role for role in ("test", "val") if role in rows and role not in kept]:
        report_unlabelled_split(source, lost[0], kept)
    chosen = without_spare_split(source, kept)
    for role, own in chosen.items():
        if count := len(rows[role]) - len(own):
            first = where(next(row for row in rows[role] if labels[row] in void))
            message = f"ignoring {count} {role} image(s) without a label, such as {first}"
            warnings.warn(message, stacklevel=2)
    _report_minus_one(seen["train"], source)
    _refuse_identifiers(labels, chosen, source)
    return chosen


def is_multilabel(labels: Iterable[Label | None]) -> bool:
    return any(label and (len(label.classes) != 1 or label.difficult) for label in labels)


def check_whole_numbers(
    labels: Iterable[Label | None], source: str, floats: bool, picked: str | None = None
) -> None:
    """Tell ages from numbered classes, which have no gaps, or enough rows, or as many rows each.

    Args:
        floats: Whether the numbers are written as `34.0`.
        picked: Their column, if the user named it.
    """
    uses = Counter(labels)
    names = [label.classes[0] for label in uses if label and len(label.classes) == 1]
    if len(names) < len(uses) or len(names) <= MOST_GRADES or not all(map(_WHOLE.fullmatch, names)):
        return
    low, high = min(map(int, names)), max(map(int, names))
    numbered = low in (-1, 0, 1) and high - low < len(names)
    even = max(uses.values()) <= 2 * min(uses.values())
    scattered = not numbered and not even and uses.total() < _TELLING_ROWS * len(names)
    found = f"{source} has {len(names)} different labels from {low} to {high}"
    if scattered and floats and not picked:
        raise ValueError(
            f"{found}, written as decimals and with few rows each. These look like measurements, "
            "not classes: sort them into named ranges. If they are classes, save them as integers "
            "or pick their column with --label"
        )
    if _MEASURE.fullmatch(bare(picked)) if picked else scattered and high - low < 2 * len(names):
        message = f"{found}, each a class; if they are measurements, sort them into named ranges"
        warnings.warn(message, stacklevel=2)


def _meaning_no_label(seen: _Seen) -> set[Label | None]:
    every = {label for own in seen.values() for label in own if label}
    trained = {name for label in seen["train"] if label for name in label.classes}
    one_each = not is_multilabel(seen["train"]) and not any(label.classes[1:] for label in every)

    def is_void(label: Label) -> bool:
        if not label.classes:
            return one_each
        marks = (c.lower() in PLACEHOLDERS or c.lower() in NOT_A_NUMBER for c in label.classes)
        return all(marks) and trained.isdisjoint(label.classes)

    return {None, *filter(is_void, every)}


def _report_minus_one(trained: set[Label | None], source: str) -> None:
    if {_MINUS_ONE, Label(("0",))} <= trained and Label(("-2",)) not in trained:
        message = (
            f"{source}: -1 counts as a class; if it marks unlabelled images, remove their rows"
        )
        warnings.warn(message, stacklevel=2)


def _refuse_identifiers(labels: Labels, rows: Mapping[str, list[int]], source: str) -> None:
    def count(own: list[int]) -> Counter[str]:
        return Counter(name for row in own if (label := labels[row]) for name in label.classes)

    trained, tested = count(rows["train"]), count(rows.get("test") or rows.get("val", []))
    if tested and tested.keys() <= trained.keys():
        return  # One image of each class is enough to train on.
    uses = trained + tested
    once = [name for name, times in uses.items() if times == 1]
    if len(once) >= _TELLING_ROWS and 2 * len(uses) > uses.total():
        raise ValueError(
            f"{source} has {len(uses)} different labels, of which {len(once)} occur once, such "
            f"as {once[0]!r:.60}. These look like identifiers or measurements, not classes: pick "
            "another column with --label"
        )
