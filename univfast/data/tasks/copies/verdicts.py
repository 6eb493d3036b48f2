"""Close comparisons of images by their rows, each made once, and kept for later searches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache

from PIL import Image

from univfast.common.records import digest
from univfast.data.tasks.copies.verification import is_copy

Verdicts = dict[tuple[str, str], bool]
"""By the digest of the first image, and one of the test with all the images that it saw.

So a verdict holds in any set of images.
"""


class Judge:
    """Answers from `verdicts` where it can, and adds to them. `digests` are of the rows' pixels."""

    def __init__(
        self, read: Callable[[int], Image.Image], digests: Sequence[str], verdicts: Verdicts
    ) -> None:
        self._read, self._digests, self._verdicts = lru_cache(8)(read), digests, verdicts

    def __call__(self, test: Callable[..., bool], *rows: int) -> bool:
        """What `test` says of these rows' images."""
        if (name := self._name(test.__name__, *rows)) not in self._verdicts:
            self._verdicts[name] = test(*map(self._read, rows))
        return self._verdicts[name]

    def is_copy(self, a: int, b: int, others: Iterable[int]) -> bool:
        """As the function, it takes `others` only if the two agree."""
        agree = self._name("agree", a, b)

        @cache
        def rows() -> list[int]:
            self._verdicts[agree] = True
            return sorted(others, key=self._digests.__getitem__)

        def images() -> Iterator[Image.Image]:
            yield from map(self._read, rows())

        def compare() -> bool:
            return is_copy(self._read(a), self._read(b), images())

        verdict = None if agree in self._verdicts else compare()
        if not self._verdicts.setdefault(agree, False):
            return False
        if (name := self._name("is_copy", a, b, *rows())) not in self._verdicts:
            self._verdicts[name] = compare() if verdict is None else verdict
        return self._verdicts[name]

    def _name(self, test: str, *rows: int) -> tuple[str, str]:
        return self._digests[rows[0]], digest(test, [self._digests[row] for row in rows])
