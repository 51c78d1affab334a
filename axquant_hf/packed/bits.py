"""Little-endian bit streams: code j takes stream bits j*bits to j*bits + bits - 1, lowest first.

At 3 bits, the codes 0..7 give the bytes 88 c6 fa.
"""

from math import gcd

import torch
from torch import Tensor


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes they fill."""
    return 8 // gcd(8, bits), bits // gcd(8, bits)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Codes `[..., n]` below `2**bits` to uint8 `[..., n * bits / 8]`."""
    count, size = _period(bits)
    runs = codes.to(torch.uint8).unflatten(-1, (-1, count))
    stream = runs.new_zeros(*runs.shape[:-1], size)
    for j in range(count):
        byte, shift = divmod(j * bits, 8)
        stream[..., byte] |= runs[..., j] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= runs[..., j] >> (8 - shift)
    return stream.flatten(-2)


def unpack_bits(stream: Tensor, bits: int) -> Tensor:
    """A stream along the last axis, in any integer type, to uint8 codes."""
    count, size = _period(bits)
    runs = stream.contiguous().view(torch.uint8).unflatten(-1, (-1, size))
    codes = []
    for j in range(count):
        byte, shift = divmod(j * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code = code | runs[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, -1).flatten(-2)
