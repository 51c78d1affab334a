"""Add products with a matrix to a program."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...packed import Band
from . import products, routing
from .emit import KINDS
from .program import Order, Program
from .unpacking import Coding

_CHUNK = int(os.environ.get("CHUNK", 2**17))  # bytes of codes in a task: long enough to stream, short enough to stay in cache for the next tokens


def scratch(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


class Routes(NamedTuple):
    """Slots grouped by their experts."""

    experts: Tensor  # int64 [slots], each in range
    runs: Tensor
    order: Tensor


def sort_slots(program: Program, experts: Tensor, count: int) -> Routes:
    slots = experts.numel()
    cursors, runs, order = (scratch(*s, dtype=torch.int64) for s in ((count,), (min(slots, count), 3), (slots,)))
    program.add(routing.sort_slots(), 1, experts, slots, count, cursors, runs, order)
    return Routes(experts, runs, order)


@dataclass(slots=True)
class Matrix:
    """A band or a float matrix, or a stack of either, as the kernels take it."""

    coding: Coding
    tensors: tuple[Tensor | None, ...]  # codes, scales, biases, levels
    rows: int
    width: int

    @classmethod
    def of(cls, band: Band | Tensor) -> "Matrix":
        if isinstance(band, Tensor):
            coding = Coding(8 * band.element_size(), 0, KINDS[band.dtype])
            return cls(coding, (band.contiguous(), None, None, None), *band.shape[-2:])
        codes, scales, biases, levels, width = band.codes, band.scales, band.biases, band.levels, band.width
        if (  # the kernels trust these
            codes.dtype != torch.int32
            or codes.shape != (*scales.shape[:-1], width * band.bits // 32)
            or (biases is not None and biases.shape != scales.shape)
            or (levels is not None and (levels.shape, levels.dtype) != ((2**band.bits,), torch.float32))
            or not all(t is None or t.is_cpu for t in (codes, scales, biases, levels))
        ):
            raise ValueError("The tensors of a packed weight do not fit each other")
        tensors = tuple(t if t is None else t.contiguous() for t in (codes, scales, biases, levels))
        return cls(Coding.of(band), tensors, codes.shape[-2], width)

    def arrange(self, program: Program, x: Tensor, column: int = 0) -> Tensor:
        """The columns of `x` from `column`, as `multiply` reads them."""
        rows, stride = x.shape
        out = scratch(rows, self.width * 3 // 2)
        program.add(products.arrange(self.coding, KINDS[x.dtype]), rows, x, stride, column, out, self.width)
        return out

    def multiply(self, program: Program, x: Tensor, routes: Routes | None, order: Order = Order.AFTER) -> Tensor:
        """float32 `[slots, rows]`. If there are more slots than rows of `x`, consecutive slots share a row."""
        slots, matrices = (x.shape[0], 1) if routes is None else (routes.order.shape[0], routes.runs.shape[0])
        out, chunk = scratch(slots, self.rows), self._chunk(matrices)
        program.add(
            products.multiply(self.coding),
            matrices * -(-self.rows // chunk),
            *self.tensors,
            *(self.rows, self.width, chunk, x, x.shape[1], out, slots, slots // x.shape[0]),
            *(() if routes is None else (routes.runs, routes.order)),
            order=order,
        )
        return out

    def decode(self, program: Program, out: Tensor) -> None:
        code, chunk = products.decode(self.coding, KINDS[out.dtype]), self._chunk(1)
        program.add(code, -(-self.rows // chunk), *self.tensors, self.rows, self.width, chunk, out, order=Order.AFTER)

    def _chunk(self, matrices: int) -> int:
        """Rows in a task, such that every thread gets as many tasks."""
        threads = -(-torch.get_num_threads() // matrices)
        tasks = threads * -(-self.rows * self.width * self.coding.bits // (8 * _CHUNK * threads))
        return products.ROWS * -(-self.rows // (tasks * products.ROWS))
