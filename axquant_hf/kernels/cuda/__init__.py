"""Triton kernels for NVIDIA GPUs."""

from torch import Tensor

from ...packed import Band
from .products import GEMM_TOKENS, decode, decode_then_multiply, multiply

__all__ = ["NAME", "decode", "matmul", "supports"]

NAME = "triton"


def supports(band: Band) -> bool:
    tensors = (band.codes, band.scales, band.biases, band.levels)
    return band.group_size % 32 == 0 and all(tensor is None or tensor.is_contiguous() for tensor in tensors)


def matmul(x: Tensor, band: Band, experts: Tensor | None = None) -> Tensor:
    if experts is None and len(x) > GEMM_TOKENS:
        return decode_then_multiply(x, band)
    return multiply(x, [[band]], experts=None if experts is None else experts.contiguous())
