"""The block Walsh-Hadamard rotation, in Sylvester order. It is orthogonal and its own inverse."""

from functools import cache

import torch
from torch import Tensor


@cache
@torch.inference_mode(False)  # the cached matrix may later take part in a backward pass
def _matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, dtype=dtype, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix


def rotate(x: Tensor, block: int) -> Tensor:
    """Rotate each run of `block` values along the last axis."""
    # The matrix holds only +-1, which every float type stores exactly.
    return (x.unflatten(-1, (-1, block)) @ _matrix(block, x.dtype, x.device)).flatten(-2) * block**-0.5
