"""Numbers in text as float32, correctly rounded, a whole array at a time.

A parser that branches on each character takes 15 ns a number. Nearly all in a file of vectors look
like -0.12345, and those are worked out here as 64-bit words, eight characters at once.
"""

import numpy as np
from numpy.typing import NDArray

_ZERO = int.from_bytes(b"0.000000", "little")
# Added to a text's difference from that, it sets the top bit of each byte that has no place there.
_ROOM = int.from_bytes(bytes([118, 127, *[118] * 6]), "little")
_TOP_BITS = 0x8080808080808080
# Join digits into pairs, those into fours, and those into eights. The first is the lowest byte.
_JOINS = [(8, 10, 0x00FF00FF00FF00FF), (16, 100, 0x0000FFFF0000FFFF), (32, 10_000, 0xFFFFFFFF)]


def parse_decimals(
    text: bytes, starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> NDArray[np.float32]:
    """The numbers `text[start:end]`, in ascending places. Anything else is a ValueError."""
    values, plain = _plain_decimals(text, starts, ends)
    if len(others := np.flatnonzero(~plain)):
        values[others] = _any_numbers(text, starts[others], ends[others])
    return values


def _plain_decimals(
    text: bytes, starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Values, and which are right: those of one digit and up to six decimals, with any minus."""
    negative = np.frombuffer(text, np.uint8).take(starts) == ord("-")
    starts = starts + negative
    digits = np.ndarray(len(text) + 1, "<u8", text + bytes(8), strides=1)[starts]
    spare_bits = (64 - 8 * (ends - starts)).view(np.uint64)
    digits ^= _ZERO
    digits &= np.uint64(2**64 - 1) >> spare_bits
    plain = (spare_bits < 64) & (((digits + _ROOM) | digits) & _TOP_BITS == 0)
    digits += 255 * (digits & 255)  # The first digit takes the place of the point.
    for bits, base, mask in _JOINS:
        digits *= (base << bits) + 1
        digits >>= bits
        digits &= mask
    # Both sides are exact in float32, so this rounds once.
    millions = (1 - 2 * negative.view(np.int8)) * np.float32(1e6)
    return digits.astype(np.int32).astype(np.float32) / millions, plain


def _any_numbers(
    text: bytes, starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> NDArray[np.float32]:
    import pyarrow as pa

    # Arrow's strings must adjoin, so what lies between two numbers is a string too, marked null.
    edges = np.stack([starts, ends], 1).ravel()
    buffers = b"\x55" * (len(edges) // 8 + 1), edges, text
    texts = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [*map(pa.py_buffer, buffers)])
    return np.frombuffer(texts.cast(pa.float32()).buffers()[1], np.float32, len(texts))[::2]
