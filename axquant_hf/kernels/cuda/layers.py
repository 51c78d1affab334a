"""The small operations between a decode step's products. Inputs are `[tokens, channels]`, with any row stride."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...packed import PackedWeight
from .launch import launch

_BLOCK = 512


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def inverse_rms(x: tl.tensor, SIZE: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 0) / SIZE + EPS)


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channels = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * SIZE + channels, channels < SIZE
    x = load_float(hidden + at, inside)
    if update is not None:
        x = (x + SCALE * load_float(update + at, inside)).to(out.dtype.element_ty).to(tl.float32)
    gain = OFFSET + load_float(weight + channels, inside)
    tl.store(out + at, x, inside)
    tl.store(out + tl.num_programs(0) * SIZE + at, x * inverse_rms(x, SIZE, EPS) * gain, inside)


def add_and_norm(
    hidden: Tensor, update: Tensor | None, scale: float, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, ...]:
    """`hidden + scale * update`, both contiguous, and its RMS norm."""
    out, (tokens, size) = hidden.new_empty(2, *hidden.shape), hidden.shape
    constants = scale, eps, offset, size, next_power_of_2(size)
    launch(_add_and_norm, (tokens,), hidden, update, weight, out, *constants, num_warps=8 if size > 1024 else 4)
    return out.unbind()


@triton.jit
def _activate(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    out: tl.tensor,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = load_float(gate + token * gate_stride + channels, channels < SIZE)
    u = load_float(up + token * up_stride + channels, channels < SIZE)
    if LIMIT is not None:
        g, u = tl.minimum(g, LIMIT), tl.maximum(tl.minimum(u, LIMIT), -LIMIT)
    tl.store(out + token * SIZE + channels, g * tl.sigmoid(SLOPE * g) * (u + SHIFT), channels < SIZE)


def activate(gate: Tensor, up: Tensor, slope: float, limit: float, shift: float) -> Tensor:
    out, (tokens, size) = gate.new_empty(gate.shape), gate.shape
    constants = slope, None if limit == torch.inf else limit, shift, size, _BLOCK
    launch(_activate, (tokens, cdiv(size, _BLOCK)), gate, gate.stride(0), up, up.stride(0), out, *constants)
    return out


@triton.jit
def _route(
    logits: tl.tensor,
    stride: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    RENORMALIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, each = tl.program_id(0), tl.arange(0, BLOCK)
    scores = load_float(logits + token * stride + each, each < COUNT)
    # With NaN out of the way, whatever the input, every chosen index is an expert's.
    left = tl.where(each < COUNT, tl.where(scores > -1e30, scores, -1e30), -float("inf"))
    shares = tl.where(each < COUNT, tl.exp(scores - tl.max(left, 0)), 0.0)
    ranks = tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = each == tl.argmax(left, 0)
        ranks, left = tl.where(best, rank, ranks), tl.where(best, -float("inf"), left)
    total = tl.sum(tl.where(ranks < TOP_K, shares, 0.0) if RENORMALIZE else shares, 0)
    tl.store(experts + token * TOP_K + ranks, each, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, shares / total, ranks < TOP_K)


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts and their float32 weights, both flat."""
    tokens, count = logits.shape
    experts, weights = (logits.new_empty(tokens * top_k, dtype=dtype) for dtype in (torch.int64, torch.float32))
    constants = renormalize, top_k, count, next_power_of_2(count)
    launch(_route, (tokens,), logits, logits.stride(0), experts, weights, *constants, num_warps=1)
    return experts, weights


@triton.jit
def _combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if shared is not None:
        total = load_float(shared + token * SIZE + channels, channels < SIZE)
    if gate is not None:
        total *= tl.sigmoid(tl.load(gate + token * gate_stride).to(tl.float32))
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        total += tl.load(weights + pair) * load_float(outputs + pair * SIZE + channels, channels < SIZE)
    tl.store(out + token * SIZE + channels, total, channels < SIZE)


def combine(outputs: Tensor, weights: Tensor, top_k: int, shared: Tensor | None, gate: Tensor | None) -> Tensor:
    """The weighted sum of each token's contiguous `outputs`, plus `sigmoid(gate) * shared`."""
    tokens, size = len(outputs) // top_k, outputs.shape[1]
    out, stride = outputs.new_empty(tokens, size), 0 if gate is None else gate.stride(0)
    launch(_combine, (tokens, cdiv(size, _BLOCK)), outputs, weights, shared, gate, stride, out, top_k, size, _BLOCK)
    return out


@triton.jit
def _transform(
    x: tl.tensor,
    stride: tl.tensor,
    channel_scale: tl.tensor,
    permutation: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    FAN_OUT: tl.constexpr,
    STAGES: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + lanes
    expert = 0 if experts is None else tl.load(experts + token)
    sources = columns
    if permutation is not None:
        sources = tl.load(permutation + expert * WIDTH + columns, columns < WIDTH, WIDTH)
    values = load_float(x + token // FAN_OUT * stride + sources, sources < FEATURES)
    if channel_scale is not None:
        values *= load_float(channel_scale + expert * FEATURES + sources, sources < FEATURES)
    for stage in tl.static_range(STAGES):  # the butterflies of the Walsh-Hadamard transform
        partners = tl.gather(values, lanes ^ (1 << stage), 0)
        values = tl.where((lanes & (1 << stage)) == 0, values + partners, partners - values)
    tl.store(out + token * WIDTH + columns, values * 2.0 ** (-STAGES / 2), columns < WIDTH)


def transform(x: Tensor, weight: PackedWeight, experts: Tensor | None) -> Tensor:
    """`weight.transform` in one launch. The result has a row for each of `experts` only if they differ in it."""
    if weight.permutation is None and weight.channel_scale is None:
        if not weight.rotation and weight.width == weight.in_features:
            return x
        experts = None
    out, block = x.new_empty(len(x if experts is None else experts), weight.width), max(weight.rotation, 128)
    tensors = weight.channel_scale, weight.permutation, experts, out
    constants = len(out) // len(x), max(weight.rotation.bit_length() - 1, 0), weight.in_features, weight.width, block
    launch(_transform, (len(out), cdiv(weight.width, block)), x, x.stride(0), *tensors, *constants)
    return out
