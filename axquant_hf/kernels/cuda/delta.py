"""The gated delta rule for one new token of each sequence.

As for attention, a record in device memory gives the cache: the address of the convolution's window
`[batch, channels, taps]`, then that of the float32 state `[batch, heads, key_dim, value_dim]`. Both change in place.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from .attention import pointer
from .launch import launch
from .layers import inverse_rms, load_float


@triton.jit
def _convolve(
    record: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, channels = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = channels < tl.where(tl.load(record) != 0, CHANNELS, 0)
    window = tl.load(record).to(x.dtype) + (sequence * CHANNELS + channels) * TAPS
    inputs: tl.tuple = ()
    for tap in tl.static_range(1, TAPS):
        inputs += (load_float(window + tap, live),)
    inputs += (load_float(x + sequence * stride + channels, live),)
    total = tl.zeros((BLOCK,), tl.float32) if bias is None else load_float(bias + channels, live)
    for tap in tl.static_range(TAPS):
        total += inputs[tap] * load_float(weight + channels * TAPS + tap, live)
    tl.debug_barrier()  # the whole window is read before any of it moves
    for tap in tl.static_range(TAPS):
        tl.store(window + tap, inputs[tap], live)
    tl.store(out + sequence * CHANNELS + channels, total * tl.sigmoid(total), channels < CHANNELS)


def convolve(record: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The causal convolution's newest output, after SiLU."""
    out, (batch, channels) = x.new_empty(x.shape), x.shape
    constants = channels, weight.shape[-1], 128
    launch(_convolve, (batch, cdiv(channels, 128)), record, x, x.stride(0), weight, bias, out, *constants)
    return out


@triton.jit
def _update(
    record: tl.tensor,
    qkv: tl.tensor,
    z: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    strides: tl.tuple,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    rows, columns = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    in_key, in_value = rows < KEY_DIM, columns < VALUE_DIM
    live = (rows[:, None] < tl.where(tl.load(record) != 0, KEY_DIM, 0)) & in_value[None, :]
    at = ((sequence * HEADS + head) * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
    state = load_float(pointer(record + 1, tl.float32) + at, live)
    qkv += sequence * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    key_head = head // (HEADS // KEY_HEADS)
    query = load_float(qkv + key_head * KEY_DIM + rows, in_key)
    key = load_float(qkv + (KEY_HEADS + key_head) * KEY_DIM + rows, in_key)
    value = load_float(qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, in_value)
    gate = load_float(z + sequence * strides[0] + head * VALUE_DIM + columns, in_value)
    beta = tl.sigmoid(tl.load(b + sequence * strides[1] + head).to(tl.float32))
    step = tl.load(a + sequence * strides[2] + head).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    softplus = tl.maximum(step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(step)))
    state *= tl.exp(-tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus)
    query *= inverse_rms(query, 1, 1e-6) * KEY_DIM**-0.5
    key *= inverse_rms(key, 1, 1e-6)
    state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * beta)[None, :]
    tl.store(pointer(record + 1, tl.float32) + at, state, live)
    result = tl.sum(state * query[:, None], 0)
    result *= inverse_rms(result, VALUE_DIM, EPS) * load_float(gain + columns, in_value) * gate * tl.sigmoid(gate)
    tl.store(out + (sequence * HEADS + head) * VALUE_DIM + columns, result, in_value)


def update(
    record: Tensor, qkv: Tensor, zba: list[Tensor], parameters: tuple[Tensor, ...], eps: float, key_heads: int
) -> Tensor:
    """Advance the state, and return `norm(output) * silu(z)`. `parameters` are A_log, dt_bias and the norm's weight."""
    out, (batch, heads) = qkv.new_empty(zba[0].shape), zba[1].shape
    sizes = (qkv.shape[1] - out.shape[1]) // (2 * key_heads), out.shape[1] // heads
    strides = tuple(tensor.stride(0) for tensor in zba)
    constants = eps, key_heads, heads, *sizes, *map(next_power_of_2, sizes)
    launch(_update, (batch, heads), record, qkv, *zba, strides, *parameters, out, *constants, num_warps=8)
    return out
