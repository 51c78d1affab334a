"""Products with a packed weight, as direct calls and as an operator that autograd and `torch.compile` understand."""

from typing import Any

import torch
from torch import Tensor

from ..packed import Band, PackedWeight
from . import backends, reference


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for `x` `[..., in]`, in the type of `x`."""
    out = _product(x.reshape(-1, x.shape[-1]), weight, None)
    return (out if bias is None else out + bias.to(out.dtype)).view(*x.shape[:-1], out.shape[-1])


def routed(x: Tensor, weight: PackedWeight, experts: Tensor) -> Tensor:
    """Row `t` of `x` `[tokens, in]` times expert `experts[t]` of a stack."""
    return _product(x, weight, experts)


def lookup(ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """The rows `ids` of a matrix."""
    flat = ids.flatten()
    rows = tuple(band.map_rows(lambda tensor: tensor.index_select(0, flat)) for band in weight.bands)
    decode = Band.decode if torch.compiler.is_compiling() else backends.decode
    stored = decode(rows[0]) if len(rows) == 1 else torch.cat([decode(band) for band in rows], -1)
    return weight.restore(stored).to(dtype).reshape(*ids.shape, weight.in_features)


def _product(x: Tensor, weight: PackedWeight, experts: Tensor | None) -> Tensor:
    if x.shape[1] != weight.in_features or x.device != weight.device:
        raise RuntimeError(f"Cannot multiply {list(x.shape)} on {x.device} by {list(weight.shape)} on {weight.device}")
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if not x.shape[0]:
        return x.new_empty(0, weight.shape[-2])
    multiply = _through_operator if x.requires_grad or torch.compiler.is_compiling() else backends.matmul
    x = weight.transform(x, experts)
    if len(weight.bands) == 1:
        return multiply(x.contiguous(), weight.bands[0], experts)
    columns = x.split([band.width for band in weight.bands], 1)
    products = [multiply(part.contiguous(), band, experts) for part, band in zip(columns, weight.bands, strict=True)]
    return torch.stack(products).sum(0)


def _through_operator(x: Tensor, band: Band, experts: Tensor | None) -> Tensor:
    return _matmul(x, experts, band.codes, band.scales, band.biases, band.levels, band.bits, band.group_size)


@torch.library.custom_op("axquant::matmul", mutates_args=())
def _matmul(
    x: Tensor,
    experts: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    biases: Tensor | None,
    levels: Tensor | None,
    bits: int,
    group_size: int,
) -> Tensor:
    return backends.matmul(x.contiguous(), Band(codes, scales, biases, levels, bits, group_size), experts)


@_matmul.register_fake
def _(x: Tensor, experts: Tensor | None, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[-2])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:6])
    ctx.precision = inputs[6:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only the input has a gradient. The weight is decoded again rather than kept in float since the forward pass."""
    experts, *tensors = ctx.saved_tensors
    band = Band(*tensors, *ctx.precision)
    if experts is None:
        return _input_gradient(grad, band), *[None] * 7
    gradient = reference.by_expert(grad, experts, lambda rows, e: _input_gradient(rows, band.map_rows(lambda t: t[e])))
    return gradient, *[None] * 7


def _input_gradient(grad: Tensor, band: Band) -> Tensor:
    total = grad.new_zeros(len(grad), band.width)
    for rows, part in reference.decoded_rows(band, grad.dtype):
        total += grad[:, rows] @ part
    return total


_matmul.register_autograd(_backward, setup_context=_remember)
