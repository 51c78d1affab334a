"""A list of kernel calls that runs on PyTorch's own threads, with no return to Python in between.

Each call is split into numbered tasks. Threads draw tickets for tasks from one counter, and wait until the
tasks that theirs depends on are done. Any number of threads, arriving at any time, therefore finishes the work.
"""

import ctypes
import struct
import sys
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from .compiler import FEATURES, kernel
from .emit import I64, Emitter, Value
from .vectors import instruction, int64s

_ARGUMENTS = 24
_CODE, _FIRST, _END, _AFTER, _FIELDS = range(5)  # a call's record; its arguments follow
_RECORD = _FIELDS + _ARGUMENTS
_CALLS, _YIELD, _TICKETS, _DONE, _HEADER = 0, 1, 16, 32, 48  # the counters have cache lines of their own
_PATIENCE = 2000  # spins before a waiting thread offers its core to others

_yield = ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
_YIELD_ADDRESS = ctypes.cast(_yield, ctypes.c_void_p).value or 0
# The OpenMP runtime that PyTorch is linked to. A pool of our own would compete with its spinning threads.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes, _parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None

Argument = Tensor | int | float | None


class Order(Enum):
    AFTER = auto()  # waits for all earlier calls
    BESIDE = auto()  # independent of the call before it
    ROWWISE = auto()  # like AFTER, but of a ROWWISE call just before it, task i needs only task i


class Program:
    """Not for two threads at once. It keeps the tensors among its arguments alive."""

    def __init__(self) -> None:
        self._table = array("q", bytes(8 * _HEADER))
        self._table[_YIELD] = _YIELD_ADDRESS
        self._tensors: list[Tensor] = []
        self._first = self._end = self._after = 0
        self._rowwise = False

    def add(self, code: int, tasks: int, *arguments: Argument, order: Order = Order.ROWWISE) -> int:
        """Call `code(task, *arguments)` for each task. Returns the place of the first argument, for `change`."""
        assert tasks > 0 and len(arguments) <= _ARGUMENTS
        rowwise = order is Order.ROWWISE
        if not (rowwise and self._rowwise and tasks == self._end - self._first):  # else the two share their tickets
            self._first, self._end = self._end, self._end + tasks
            self._after = self._after if order is Order.BESIDE else self._first
        self._rowwise = rowwise
        place = len(self._table) + _FIELDS
        self._table.extend((code, self._first, self._end, self._after, *map(self._encode, arguments)))
        self._table.frombytes(bytes(8 * (_ARGUMENTS - len(arguments))))
        self._table[_CALLS] += 1
        return place

    def change(self, place: int, *arguments: int) -> None:
        self._table[place : place + len(arguments)] = array("q", arguments)

    def run(self, threads: int) -> None:
        self._table[_TICKETS] = self._table[_DONE] = 0
        table = self._table.buffer_info()[0]
        if threads > 1 and _parallel is not None:
            _parallel(_worker(), table, threads, 0)
            return
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_worker())
        helpers = [_pool().submit(work, table) for _ in range(threads - 1)]
        try:
            work(table)
        finally:
            for helper in helpers:
                helper.result()

    def _encode(self, argument: Argument) -> int:
        if type(argument) is int:
            return argument
        if isinstance(argument, Tensor):
            self._tensors.append(argument)
            return argument.data_ptr()
        return struct.unpack("q", struct.pack("d", argument))[0] if isinstance(argument, float) else int(argument or 0)


@cache
def _pool() -> ThreadPoolExecutor:
    """For builds of PyTorch without GNU OpenMP's interface."""
    return ThreadPoolExecutor(thread_name_prefix="axquant")


@instruction
def _increment(typing: Any, address: Any) -> Any:
    return types.int64, lambda e, address: e.atomic_rmw("add", e.pointer(address, I64), I64(1), "acq_rel")


@instruction
def _poll(typing: Any, address: Any) -> Any:
    return types.int64, lambda e, address: e.load_atomic(e.pointer(address, I64), "acquire", 8)


@instruction
def _pause(typing: Any) -> Any:
    return types.void, lambda e: "sse2" in FEATURES and e.intrinsic("x86.sse2.pause", ir.VoidType())


@instruction
def _call(typing: Any, code: Any, task: Any, arguments: Any) -> Any:
    """The caller clears the stack in every 64-bit C convention, so a callee may take fewer arguments."""

    def emit(e: Emitter, code: Value, task: Value, arguments: Value) -> None:
        values = [task, *(e.load(e.pointer(e.offset(arguments, i, 8), I64)) for i in range(_ARGUMENTS))]
        e.call(e.pointer(code, ir.FunctionType(ir.VoidType(), [I64] * len(values))), values)

    return types.void, emit


@kernel
def _worker() -> Callable[..., None]:
    def work(address: int) -> None:
        table = int64s(address)
        record, stop = _HEADER, _HEADER + table[_CALLS] * _RECORD
        while True:
            ticket = _increment(address + 8 * _TICKETS)
            while record < stop and ticket >= table[record + _END]:
                record += _RECORD
            if record == stop:
                return
            spins = 0
            while _poll(address + 8 * _DONE) < table[record + _AFTER]:
                _pause()
                spins += 1
                if spins > _PATIENCE:
                    _call(table[_YIELD], 0, address)
            call = record
            while call < stop and table[call + _END] == table[record + _END]:
                _call(table[call + _CODE], ticket - table[call + _FIRST], address + 8 * (call + _FIELDS))
                call += _RECORD
            _increment(address + 8 * _DONE)

    return work
