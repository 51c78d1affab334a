"""Kernels that multiply by a matrix, packed or float, and that decode one. All arithmetic is float32."""

import os
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from .compiler import kernel
from .emit import F32, FLOAT32, I64, LANES, Emitter, Value, item_size
from .unpacking import FLOATS, Coding, Row, arrange_block, for_blocks, sums_at
from .vectors import instruction, int64s

ROWS = 4  # of a tile, which shares each load of the input
_TOKENS = 4  # of a tile for many tokens, which shares the unpacking
_AHEAD = int(os.environ.get("AHEAD", 4096))  # bytes


def _tile(e: Emitter, coding: Coding, rows: list[Row], inputs: list[Value], width: Value) -> list[list[Value]]:
    """The product of each row with each arranged input."""
    totals = [[cgutils.alloca_once_value(e.builder, FLOATS(None)) for _ in inputs] for _ in rows]

    def accumulate(slots: list[Value], weights: Value, vectors: list[Value]) -> None:
        for slot, vector in zip(slots, vectors, strict=True):
            e.store(e.fma(weights, vector, e.load(slot)), slot)

    def block(column: Value, depth: int) -> None:
        # The tile reads its rows side by side, which hides from the hardware that they form one stream.
        ahead = e.offset(rows[0].codes, e.lshr(column, I64(3)), coding.bits * len(rows))
        for line in range(0, len(rows) * depth * LANES * coding.bits // 8, 64):
            if _AHEAD:
                e.prefetch(e.offset(ahead, _AHEAD + line))
        scales = [row.scales(column, depth) for row in rows]
        dots: list[Value] = [None] * len(rows)
        for j, values in enumerate(zip(*(row.values(column, depth) for row in rows), strict=True)):
            vectors = [e.read(e.offset(e.offset(x, column, 4), j * LANES, 4), FLOAT32, LANES) for x in inputs]
            for r, (value, scale) in enumerate(zip(values, scales, strict=True)):
                if scale is not None and len(inputs) == 1:  # scaling the dot product saves a multiplication a code
                    dots[r] = e.fma(value, vectors[0], dots[r])
                else:
                    accumulate(totals[r], value if scale is None else e.fmul(value, scale), vectors)
        for row, slots, dot, scale in zip(rows, totals, dots, scales, strict=True):
            if dot is not None:
                accumulate(slots, scale, [dot])
            if (biases := row.biases(column, depth)) is not None:
                accumulate(slots, biases, [e.read(sums_at(e, x, width, column), FLOAT32, LANES) for x in inputs])

    for_blocks(e, coding.depths, width, block)
    return [[e.total(e.load(slot)) for slot in slots] for slots in totals]


@instruction
def _multiply_rows(typing: Any, code: Any, matrix: Any, width: Any, start: Any, stop: Any, xs: Any, outs: Any) -> Any:
    """For each of the addresses `xs` and `outs`: `out[row] = x . matrix[row]`, from row `start` to `stop`."""
    coding = _CODINGS[code.literal_value]
    height = ROWS if len(xs) == 1 or LANES == 16 else ROWS // 2  # as the registers allow

    def emit(e: Emitter, _: Value, matrix: Value, width: Value, start: Value, stop: Value, *tuples: Value) -> None:
        addresses, inputs, outputs = (cgutils.unpack_tuple(e.builder, each) for each in (matrix, *tuples))
        last = e.sub(stop, I64(1))
        with cgutils.for_range_slice(e.builder, start, stop, I64(height)) as (first, _):
            # A tile that would pass the last row repeats it instead.
            numbers = [e.intrinsic("smin.i64", I64, e.offset(first, r), last) for r in range(height)]
            rows = [Row(e, coding, addresses, width, number) for number in numbers]
            for number, results in zip(numbers, _tile(e, coding, rows, inputs, width), strict=True):
                for out, result in zip(outputs, results, strict=True):
                    e.store(result, e.pointer(e.offset(out, number, 4), F32))

    return types.void, emit


@kernel
def multiply(coding: Coding) -> Callable[..., None]:
    """`out[slot] = x[slot // repeat] @ matrix.T`. A task is a chunk of rows, for all slots of one expert.

    `runs` and `order` come from `routing.sort_slots`. Without them there is one matrix, and all slots use it.
    """
    code = _register(coding)

    def run(
        task: int,
        codes: int,
        scales: int,
        biases: int,
        levels: int,
        rows: int,
        width: int,
        chunk: int,
        x: int,
        x_stride: int,
        out: int,
        slots: int,
        repeat: int,
        runs: int,
        order: int,
    ) -> None:
        index, part = divmod(task, (rows + chunk - 1) // chunk)
        expert, at, end = 0, 0, slots
        if runs:
            expert, at, end = int64s(runs)[3 * index], int64s(runs)[3 * index + 1], int64s(runs)[3 * index + 2]
        matrix, start = (codes, scales, biases, levels), expert * rows + part * chunk
        stop = min(start + chunk, (expert + 1) * rows)
        out, x_stride = out - 4 * expert * rows, 4 * x_stride
        while at < end:
            a, b, c, d = at, at + 1, at + 2, min(at + 3, end - 1)
            if end - at < _TOKENS - 1:
                a = int64s(order)[a] if runs else a
                _multiply_rows(code, matrix, width, start, stop, (x + a // repeat * x_stride,), (out + 4 * a * rows,))
                at += 1
                continue
            if runs:
                a, b, c, d = int64s(order)[a], int64s(order)[b], int64s(order)[c], int64s(order)[d]
            xs = (
                x + a // repeat * x_stride,
                x + b // repeat * x_stride,
                x + c // repeat * x_stride,
                x + d // repeat * x_stride,
            )
            outs = (out + 4 * a * rows, out + 4 * b * rows, out + 4 * c * rows, out + 4 * d * rows)
            _multiply_rows(code, matrix, width, start, stop, xs, outs)
            at += _TOKENS

    return run


@instruction
def _arrange_row(typing: Any, code: Any, kind: Any, x: Any, out: Any, width: Any) -> Any:
    coding, x_kind = _CODINGS[code.literal_value], kind.literal_value

    def emit(e: Emitter, _: Value, __: Value, x: Value, out: Value, width: Value) -> None:
        def block(column: Value, depth: int) -> None:
            parts, sums = arrange_block(
                e, coding, e.read(e.offset(x, column, item_size(x_kind)), x_kind, depth * LANES)
            )
            for j, part in enumerate(parts):
                e.write(e.offset(e.offset(out, column, 4), j * LANES, 4), FLOAT32, part)
            e.write(sums_at(e, out, width, column), FLOAT32, sums)

        for_blocks(e, coding.depths, width, block)

    return types.void, emit


@kernel
def arrange(coding: Coding, kind: int) -> Callable[..., None]:
    """`width` columns of a row of `x`, from `column`, to a row of `out`, which is half as long again."""
    code, size = _register(coding), item_size(kind)

    def run(row: int, x: int, x_stride: int, column: int, out: int, width: int) -> None:
        _arrange_row(code, kind, x + size * (row * x_stride + column), out + 6 * row * width, width)

    return run


@instruction
def _decode_row(typing: Any, code: Any, kind: Any, matrix: Any, width: Any, number: Any, out: Any) -> Any:
    coding, out_kind = _CODINGS[code.literal_value], kind.literal_value

    def emit(e: Emitter, _: Value, __: Value, matrix: Value, width: Value, number: Value, out: Value) -> None:
        row = Row(e, coding, cgutils.unpack_tuple(e.builder, matrix), width, number)
        with cgutils.for_range_slice(e.builder, I64(0), width, I64(32)) as (start, _):
            scales, biases = row.scales(start, 1), row.biases(start, 1)
            for column in (e.offset(start, lane) for lane in range(0, 32, LANES)):
                values = e.fma(next(row.values(column, 1)), scales, biases)
                e.write(e.offset(out, column, item_size(out_kind)), out_kind, values)

    return types.void, emit


@kernel
def decode(coding: Coding, kind: int) -> Callable[..., None]:
    """A chunk of rows as floats."""
    code, size = _register(coding), item_size(kind)

    def run(
        task: int, codes: int, scales: int, biases: int, levels: int, rows: int, width: int, chunk: int, out: int
    ) -> None:
        for row in range(task * chunk, min((task + 1) * chunk, rows)):
            _decode_row(code, kind, (codes, scales, biases, levels), width, row, out + size * row * width)

    return run


_CODINGS: dict[str, Coding] = {}


def _register(coding: Coding) -> str:
    """A name under which an intrinsic finds the coding: Numba hands it strings as constants, but not records."""
    _CODINGS[repr(coding)] = coding
    return repr(coding)
