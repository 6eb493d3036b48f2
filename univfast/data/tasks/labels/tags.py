"""Tell a cell that lists classes, `haze road`, from one that names a class, `golden retriever`."""

import re
import warnings
from collections import Counter
from collections.abc import Collection
from typing import Literal

from univfast.data.tasks.cells import NUMBER, as_flag

# What a column's name says of its cells: one class each, any number, or nothing. The user who
# picks a column of one class has `confirmed` that.
Arity = Literal["one", "confirmed", "several", "unknown"]

_PUNCTUATION = re.compile("[;|,]")
_BARS = re.compile("[;|]")
_SPACE = re.compile(r"\s+")


def split_tags(texts: Collection[str], arity: Arity, column: str) -> dict[str, tuple[str, ...]]:
    """The classes in each of a column's different cells."""
    whole: dict[str, tuple[str, ...]] = {text: (text,) if text else () for text in texts}
    if arity != "several" and all(NUMBER.fullmatch(text) for text in texts if text):
        return whole
    separator = _PUNCTUATION if any(map(_PUNCTUATION.search, texts)) else _SPACE
    parted = {t: tuple(filter(None, map(str.strip, separator.split(t)))) for t in texts}
    cells = set(parted.values()) - {()}
    if arity == "several" and separator is _PUNCTUATION:
        return parted
    if all(len(cell) == 1 for cell in cells):
        return whole
    if len({len(cell) for cell in cells}) == 1 and _all_flags(cells):
        return parted

    # Names hold commas and spaces, but hardly these.
    combine = _words_combine(cells) or (arity == "unknown" and any(map(_BARS.search, texts)))
    doubtful = combine or _words_recur(cells)
    if not doubtful and arity != "several":
        return whole
    example = next(text for text, cell in parted.items() if len(cell) > 1)
    readings = f"{column}: {example!r} may be one class, or the {len(parted[example])} classes "
    readings += ", ".join(map(repr, parted[example]))
    as_one = "name the column 'label' and pass --label label"
    as_several = "name the column 'labels' and part them with ';'"
    if arity == "several" and combine:
        return parted
    if (arity == "several" and doubtful) or (arity == "one" and combine):
        raise ValueError(f"{readings}. For one class, {as_one}. For several, {as_several}")
    if arity == "unknown" and combine:
        warnings.warn(f"{readings}. Taking several; for one class, {as_one}", stacklevel=2)
        return parted
    if combine or arity in ("several", "unknown"):
        warnings.warn(f"{readings}. Taking one; for several, {as_several}", stacklevel=2)
    return whole


def _all_flags(cells: Collection[tuple[str, ...]]) -> bool:
    return all(as_flag(word) is not None for word in {word for cell in cells for word in cell})


def _words_combine(cells: Collection[tuple[str, ...]]) -> bool:
    """Tags stand alone, or make more cells than there are tags, in any number or position."""
    longer = [cell for cell in cells if len(cell) > 1]
    words = {word for cell in cells for word in cell}
    if all((word,) in cells for word in words) or all(map(str.isdigit, words)):
        return True
    if len(cells) <= len(words):
        return False
    sets = set(map(frozenset, cells))
    extend_another = sum(any(frozenset(cell) - {word} in sets for word in cell) for cell in longer)
    move = {cell[0] for cell in cells} & {word for cell in longer for word in cell[1:]}
    return 2 * extend_another >= len(longer) or 2 * len(move) >= len(words)


def _words_recur(cells: Collection[tuple[str, ...]]) -> bool:
    """Most names have a word of their own, as `golden retriever` has beside other retrievers."""
    uses = Counter(word for cell in cells for word in set(cell))
    longer = [cell for cell in cells if len(cell) > 1]
    borrowed = sum(all(uses[word] > 1 for word in cell) for cell in longer)
    # A name may end in another, as `hot dog` does, but seldom starts with one.
    led = sum(any((word,) in cells for word in cell[:-1]) for cell in longer)
    return len(uses) < len(cells) or 3 * max(borrowed, led) >= len(longer)
