"""Images without a file of their own can be read by other processes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from operator import methodcaller

import pytest
from torch.utils.data import DataLoader

from univfast.data.images.spool import Spool, SpooledImage

CONTENTS = [bytes([row % 256]) * (1 + row * 37 % 9000) for row in range(2000)]


def spooled():
    spool = Spool()
    return [spool.add(str(row), content) for row, content in enumerate(CONTENTS)]


def read_all(images):
    return list(map(SpooledImage.read_bytes, images))


def test_a_spool_takes_no_more_than_its_room():
    spool = Spool(room=10)
    first = spool.add("first", b"123456")
    with pytest.raises(OSError, match="No space"):
        spool.add("second", b"12345")
    assert read_all([first, spool.add("third", b"7890")]) == [b"123456", b"7890"]


def test_forked_workers_read_the_right_images():
    loader = DataLoader(
        spooled(), 50, num_workers=2, collate_fn=read_all, multiprocessing_context="fork"
    )
    assert [content for batch in loader for content in batch] == CONTENTS


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_inherit_nothing_read_them_too(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        found = pool.map(methodcaller("read_bytes"), spooled(), chunksize=500)
        assert list(found) == CONTENTS
