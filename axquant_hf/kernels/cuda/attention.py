"""Attention for one new token of each sequence.

The kernels find the cache through int64 records in device memory, so one CUDA graph serves every cache at every
length. A layer's record holds the address of its keys and of its values, both `[batch, heads, room, head_dim]`, then
`room`, the number of tokens including the new one, the address of the padding mask's column for the first of them
(or 0), and that mask's row length. With a record of zeros no cache is read or written.
"""

import triton
import triton.language as tl
from torch import Tensor, float32
from triton import next_power_of_2

from .launch import launch
from .layers import inverse_rms, load_float

RECORD = 6
PROGRAMS = 256  # the cache is cut into parts until there are about this many, to occupy the whole GPU


@triton.jit
def pointer(record: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(record).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _turn(
    head: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, NORM: tl.constexpr, SIZES: tl.constexpr
) -> tl.tensor:
    """One head after its norm and the rotary embedding."""
    size: tl.constexpr = SIZES[0]
    half: tl.constexpr = SIZES[2] // 2
    channels = tl.arange(0, SIZES[1])
    turned, partners = channels < 2 * half, tl.where(channels < half, channels + half, channels - half)
    x, other = load_float(head + channels, channels < size), load_float(head + partners, turned)
    if weight is not None:
        factor = inverse_rms(x, size, NORM[0])
        x *= factor * (NORM[1] + load_float(weight + channels, channels < size))
        other *= factor * (NORM[1] + load_float(weight + partners, turned))
    other = tl.where(channels < half, -other, other)
    return tl.where(turned, x * load_float(cos + channels, turned) + other * load_float(sin + channels, turned), x)


@triton.jit
def _append(
    record: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strides: tl.tuple,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    queries: tl.tensor,
    Q_NORM: tl.constexpr,
    K_NORM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    Q_STEP: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    sequence, head, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZES[1])
    size: tl.constexpr = SIZES[0]
    cos, sin = cos + sequence * SIZES[2], sin + sequence * SIZES[2]
    if head < HEADS:
        query = _turn(q + sequence * strides[0] + head * Q_STEP, q_weight, cos, sin, Q_NORM, SIZES)
        tl.store(queries + (sequence * HEADS + head) * size + channels, query, channels < size)
    elif tl.load(record) != 0:
        kv_head = head - HEADS
        key = _turn(k + sequence * strides[1] + kv_head * size, k_weight, cos, sin, K_NORM, SIZES)
        value = tl.load(v + sequence * strides[2] + kv_head * size + channels, channels < size)
        at = ((sequence * KV_HEADS + kv_head) * tl.load(record + 2) + tl.load(record + 3) - 1) * size + channels
        tl.store(pointer(record, q.dtype.element_ty) + at, key, channels < size)
        tl.store(pointer(record + 1, q.dtype.element_ty) + at, value, channels < size)


@triton.jit
def _attend(
    record: tl.tensor,
    queries: tl.tensor,
    sums: tl.tensor,
    logs: tl.tensor,
    SCALING: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The heads that share a key head, over one part of the cache: their outputs, and the log of each softmax's sum."""
    pair, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    size: tl.constexpr = SIZES[0]
    members, channels = tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZES[1])[None, :]
    heads, real = pair * GROUP + members, (members[:, None] < GROUP) & (channels < size)
    query = tl.load(queries + heads[:, None] * size + channels, real, 0.0)
    base = pair * tl.load(record + 2) * size
    keys, values = pointer(record, query.dtype) + base, pointer(record + 1, query.dtype) + base
    end = tl.load(record + 3).to(tl.int32)
    first = 0 if WINDOW is None else tl.maximum(end - WINDOW, 0)
    mask_end = tl.where(tl.load(record + 4) != 0, end, 0)
    mask = tl.load(record + 4).to(tl.pointer_type(tl.int64)) + pair // KV_HEADS * tl.load(record + 5)
    peak, mass = tl.full((GROUP_BLOCK,), -1e30, tl.float32), tl.zeros((GROUP_BLOCK,), tl.float32)
    total = tl.zeros(query.shape, tl.float32)
    for start in range(first + part * TOKENS, end, parts * TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        at, stored = tokens[:, None] * size + channels, (tokens[:, None] < end) & (channels < size)
        seen = (tokens < end) & (tl.load(mask + tokens, tokens < mask_end, 1) != 0)
        scores = tl.dot(query, tl.trans(tl.load(keys + at, stored, 0.0)), input_precision="ieee") * SCALING
        scores = tl.where(seen[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(shares, 1)
        value = tl.load(values + at, stored, 0.0)
        total = tl.dot(shares.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
    mass = tl.maximum(mass, 1e-30)  # a part may be empty
    tl.store(sums + (heads[:, None] * parts + part) * size + channels, total / mass[:, None], real)
    tl.store(logs + heads * parts + part, peak + tl.log(mass), members < GROUP)


@triton.jit
def _merge(
    sums: tl.tensor,
    logs: tl.tensor,
    sinks: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    sequence, head, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZES[1])
    size: tl.constexpr = SIZES[0]
    row = sequence * tl.num_programs(1) + head
    parts = row * PARTS + tl.arange(0, PARTS)
    outputs = load_float(sums + parts[:, None] * size + channels[None, :], channels[None, :] < size)
    log = tl.load(logs + parts)
    sink = -float("inf") if sinks is None else tl.load(sinks + head).to(tl.float32)
    peak = tl.maximum(tl.max(log, 0), sink)
    shares = tl.exp(log - peak)
    result = tl.sum(outputs * shares[:, None], 0) / (tl.sum(shares, 0) + tl.exp(sink - peak))
    if gate is not None:
        result *= tl.sigmoid(load_float(gate + sequence * gate_stride + head * 2 * size + channels, channels < size))
    tl.store(out + row * size + channels, result, channels < size)


HeadNorm = tuple[Tensor, float, float]  # weight, eps, offset


def _sizes(head_dim: int, turned: int = 0) -> tuple[int, int, int]:
    return head_dim, max(next_power_of_2(head_dim), 16), turned


def append(
    record: Tensor, qkv: list[Tensor], norms: list[HeadNorm | None], cos: Tensor, sin: Tensor, heads: int, head_dim: int
) -> Tensor:
    """Put the new key and value in the cache, and return the queries `[batch, heads, head_dim]`.

    `norms` are those of q and k. `cos` and `sin` are contiguous, with a row for each sequence.
    """
    (batch, q_size), kv_heads = qkv[0].shape, qkv[1].shape[1] // head_dim
    queries, strides = qkv[0].new_empty(batch, heads, head_dim), tuple(tensor.stride(0) for tensor in qkv)
    weights, settings = [norm and norm[0] for norm in norms], [norm and norm[1:] for norm in norms]
    constants = *settings, heads, kv_heads, q_size // heads, _sizes(head_dim, cos.shape[-1])
    launch(_append, (batch, heads + kv_heads), record, *qkv, strides, *weights, cos, sin, queries, *constants)
    return queries


def attend(
    record: Tensor,
    queries: Tensor,
    kv_heads: int,
    scaling: float,
    window: int | None,
    sinks: Tensor | None,
    gate: Tensor | None,
) -> Tensor:
    """`[batch, heads * head_dim]`. Head `h` has its gate at column `2 * h * head_dim` of `gate`."""
    batch, heads, head_dim = queries.shape
    parts = min(next_power_of_2(max(PROGRAMS // (batch * kv_heads), 1)), 32)
    sums = queries.new_empty(batch * heads, parts, head_dim, dtype=float32)
    logs, out = sums.new_empty(batch * heads, parts), queries.new_empty(batch, heads * head_dim)
    group, sizes = heads // kv_heads, _sizes(head_dim)
    tokens = min(max(2**14 // (sizes[1] * queries.element_size()), 16), 64)  # 16 kB of keys at a time
    constants = scaling, window, kv_heads, group, max(next_power_of_2(group), 16), sizes, tokens
    launch(_attend, (batch * kv_heads, parts), record, queries, sums, logs, *constants, num_stages=2)
    launch(_merge, (batch, heads), sums, logs, sinks, gate, 0 if gate is None else gate.stride(0), out, parts, sizes)
    return out
