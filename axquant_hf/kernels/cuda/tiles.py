"""The kernels that multiply by packed weights.

Matrices that share an input go in one launch, without being copied together: `codes`, `scales`, `biases`, `tables`,
`addends` (a layer's own bias) and `heights` have an entry for each, and their outputs lie side by side. `FAN_OUT`
neighbouring output rows share a row of `x`, as the experts of one token do.
"""

import triton
import triton.language as tl

from .runs import decode_tile, level, load_each, load_statistic, load_words, locate, pick


@triton.jit(do_not_specialize=["out_stride"])
def gemv(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    codes: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    tables: tl.tuple,
    addends: tl.tuple,
    heights: tl.tuple,
    experts: tl.tensor,
    tokens: tl.tensor,
    FAN_OUT: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    THREADS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """One token times `ROWS` rows, in float32. Scales and biases apply once to each run's sums."""
    token = tl.program_id(0) % tokens  # neighbouring programs then find each other's weights in the cache
    matrix, column, first = locate(tl.program_id(0) // tokens, heights, ROWS)
    height = pick(heights, matrix)
    row = first.to(tl.int64)
    if experts is not None:
        row += tl.load(experts + token) * height
    x += token // FAN_OUT * x_stride
    table = None if tables is None else pick(tables, matrix)
    lanes = tl.arange(0, THREADS)[None, :]
    rows = tl.arange(0, ROWS * RUNS // THREADS)[:, None] * (THREADS // RUNS) + lanes // RUNS
    if RAGGED:
        rows = tl.minimum(rows, height - first - 1)
    total = tl.zeros(rows.shape, tl.float32)
    for start in range(0, WIDTH // 32, RUNS):
        wanted = start + lanes % RUNS
        runs = wanted if WIDTH // 32 % RUNS == 0 else tl.minimum(wanted, WIDTH // 32 - 1)
        words = load_words(pick(codes, matrix) + row * (WIDTH // 32 * BITS), runs, rows, WIDTH, BITS)
        scale = load_statistic(pick(scales, matrix) + row * (WIDTH // GROUP), runs, rows, WIDTH, GROUP)
        bias = 0.0
        if biases is not None:
            bias = load_statistic(pick(biases, matrix) + row * (WIDTH // GROUP), runs, rows, WIDTH, GROUP)
        inputs = load_each(x, runs, 32, 128 // x.dtype.element_ty.primitive_bitwidth)
        # Zero, but it needs the statistics now. The assembler would load them last, and wait for memory twice.
        dot = tl.fma(scale, 0.0, bias * 0.0)
        input_sum = tl.zeros(lanes.shape, tl.float32)
        for j in tl.static_range(32):
            value, factor = level(words, table, j, BITS)
            entry = inputs[j].to(tl.float32)
            dot = tl.fma(value, entry * factor, dot)
            input_sum += entry
        dot *= scale * 2.0**60
        if biases is not None:
            dot += input_sum * bias
        total += dot if WIDTH // 32 % RUNS == 0 else tl.where(wanted == runs, dot, 0.0)
    result = tl.sum(tl.reshape(total, (ROWS, RUNS)), 1)
    block = tl.arange(0, ROWS)
    if addends is not None:
        result += tl.load(pick(addends, matrix) + row + block, first + block < height).to(tl.float32)
    tl.store(out + token * out_stride + column + first + block, result, first + block < height)


@triton.jit(do_not_specialize=["out_stride", "tokens", "span"])
def gemm(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    codes: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    tables: tl.tuple,
    addends: tl.tuple,
    heights: tl.tuple,
    order: tl.tensor,
    bounds: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    FAN_OUT: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Tiles of tokens times tiles of decoded weights, on tensor cores.

    The grid is blocks of rows, by tiles of tokens or by experts, by spans of `span` runs, each of which has its own
    slice of `out`. Expert `e` has the tokens `order[bounds[e] : bounds[e + 1]]`.
    """
    matrix, column, first = locate(tl.program_id(0), heights, ROWS)
    height, part = pick(heights, matrix), tl.program_id(2)
    row = first.to(tl.int64)
    if order is None:
        low = tl.program_id(1) * TOKENS
        high = tl.minimum(low + TOKENS, tokens)
    else:
        low, high = tl.load(bounds + tl.program_id(1)), tl.load(bounds + tl.program_id(1) + 1)
        row += tl.program_id(1) * height
    block = tl.arange(0, ROWS)[:, None]
    rows = tl.minimum(block, height - first - 1)
    for tile in range(low, high, TOKENS):
        slots = tile + tl.arange(0, TOKENS)[None, :]
        token = slots.to(tl.int64) if order is None else tl.load(order + slots, slots < high, 0)
        total = tl.zeros((ROWS, TOKENS), tl.float32)
        for start in range(part * span, tl.minimum(part * span + span, WIDTH // 32), RUNS):
            columns = start * 32 + tl.arange(0, RUNS * 32)[:, None]
            inputs = tl.load(x + token // FAN_OUT * x_stride + columns, (slots < high) & (columns < WIDTH), 0.0)
            weights = decode_tile(
                pick(codes, matrix) + row * (WIDTH // 32 * BITS),
                pick(scales, matrix) + row * (WIDTH // GROUP),
                None if biases is None else pick(biases, matrix) + row * (WIDTH // GROUP),
                None if tables is None else pick(tables, matrix),
                tl.minimum(start + tl.arange(0, RUNS)[None, :], WIDTH // 32 - 1),
                rows,
                WIDTH,
                BITS,
                GROUP,
            )
            total = tl.dot(weights.to(inputs.dtype), inputs, total, input_precision="tf32x3")
        if addends is not None:
            total += tl.where(part == 0, tl.load(pick(addends, matrix) + row + rows).to(tl.float32), 0.0)
        at = (part * tokens + token) * out_stride + column + first + block
        tl.store(out + at, total, (slots < high) & (first + block < height))


@triton.jit(do_not_specialize=["parts", "size"])
def add_parts(partial: tl.tensor, out: tl.tensor, parts: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in range(parts):
        total += tl.load(partial + at, at < size)
        partial += size
    tl.store(out + at, total, at < size)


@triton.jit(do_not_specialize=["height"])
def decode(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    table: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    runs = tl.minimum(tl.program_id(1) * RUNS + tl.arange(0, RUNS)[None, :], WIDTH // 32 - 1)
    weights = decode_tile(codes, scales, biases, table, runs, tl.minimum(rows, height - 1), WIDTH, BITS, GROUP)
    columns = tl.program_id(1) * RUNS * 32 + tl.arange(0, RUNS * 32)[None, :]
    tl.store(out + rows * WIDTH + columns, weights, (rows < height) & (columns < WIDTH))
