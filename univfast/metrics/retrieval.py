"""Recall at K between images and texts, both ways, in percent.

`images [N, d]` and `texts [M, d]` are arrays of any kind, compared by cosine, and `owners [M]` is
the row of each text's image. Ties count against the true match. A zero vector scores 0 everywhere.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from univfast.metrics._checks import check_count

# Scaling to unit length rounds, so distances within this many roundings of each other tie.
_TIE_ROUNDINGS = 16
_RESULTS_AT_ONCE = 1 << 22


def recall_at_k(
    images: Any, texts: Any, owners: Any, ks: Sequence[int] = (1, 5, 10)
) -> pd.DataFrame:
    """The share of queries with a true match in the top K: rows by direction, columns by K."""
    if not len(ks):
        raise ValueError("ks must hold at least one K, got none")
    for k in ks:
        check_count("each K", k)
    ranks = match_ranks(images, texts, owners, max(ks))
    return pd.DataFrame(
        {f"R@{k}": {way: 100 * np.mean(own <= k) for way, own in ranks.items()} for k in ks}
    )


def match_ranks(images: Any, texts: Any, owners: Any, depth: int = 10) -> dict[str, NDArray[Any]]:
    """The rank, from 1, of each query's best true match; `depth + 1` for any rank past `depth`.

    The keys are "image_to_text" and "text_to_image".
    """
    import torch  # Most scores do without it.

    from univfast.estimators.validation import as_rows

    check_count("depth", depth)
    images, texts = as_rows("images", images), as_rows("texts", texts)
    if images.shape[1] != texts.shape[1]:
        raise ValueError(
            f"images and texts must be in one space, got {images.shape[1]} and {texts.shape[1]} "
            "dimensions"
        )
    owners = torch.from_numpy(as_owners(owners, len(images), len(texts))).to(images.device)
    own = torch.arange(len(images), device=images.device)
    images, texts = _on_sphere(images, spare=-2), _on_sphere(texts.to(images.device), spare=-1)
    dtype = torch.promote_types(images.dtype, texts.dtype)
    images, texts = images.to(dtype), texts.to(dtype)
    return {
        "image_to_text": _ranks(images, own, texts, owners, depth),
        "text_to_image": _ranks(texts, owners, images, own, depth),
    }


def as_owners(owners: Any, images: int, texts: int) -> NDArray[np.int64]:
    """Check that every text has an image, and every image a text."""
    from univfast.common.arrays import on_host

    rows = np.asarray(on_host(owners))
    if rows.dtype.kind not in "iu" or rows.shape != (texts,):
        raise ValueError(
            f"owners must be {texts} integers, the row of each text's image, "
            f"got {rows.dtype} of shape {list(rows.shape)}"
        )
    if (stray := (rows < 0) | (rows >= images)).any():
        raise ValueError(
            f"text {stray.argmax()} has no match: its owner is {rows[stray][0]}, "
            f"and the images are 0 to {images - 1}"
        )
    rows = rows.astype(np.int64)
    if not (counts := np.bincount(rows, minlength=images)).all():
        raise ValueError(f"image {counts.argmin()} has no match: it is not in owners")
    return rows


def _on_sphere(rows: Any, spare: int) -> Any:
    """Unit vectors. A zero row takes a `spare` axis, at right angles to all of the other kind."""
    import torch

    rows = torch.nn.functional.pad(rows.to(torch.promote_types(rows.dtype, torch.float32)), (0, 2))
    rows[:, spare] = ~rows.any(1)
    rows /= rows.abs().amax(1, keepdim=True)  # so that the squares stay in range
    return rows.div_(rows.norm(dim=1, keepdim=True))


def _ranks(queries: Any, query_ids: Any, items: Any, item_ids: Any, depth: int) -> NDArray[Any]:
    import torch

    from univfast.ops import knn

    # Whichever way the search breaks ties, this many hold the `depth` nearest non-matches.
    k = min(depth + int(item_ids.bincount().max()), len(items))
    slack, size = _TIE_ROUNDINGS * torch.finfo(items.dtype).eps, max(1, _RESULTS_AT_ONCE // k)
    ranks = []
    for block, ids in zip(queries.split(size), query_ids.split(size), strict=True):
        distances, nearest = knn(block, items, k)
        matches = item_ids[nearest] == ids[:, None]
        best = distances.where(matches, torch.inf).amin(1, keepdim=True)
        ahead = ~matches & (distances.sqrt() <= best.sqrt() + slack)
        ranks.append(1 + ahead.sum(1).clamp(max=depth))
    return torch.cat(ranks).cpu().numpy()
