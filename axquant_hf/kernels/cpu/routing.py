"""Kernels that choose experts, group tokens by expert, and add up the experts' results."""

from collections.abc import Callable

from .compiler import kernel
from .vectors import int64s


@kernel
def sort_slots() -> Callable[..., None]:
    """`order` lists the slots by expert. `runs` gets (expert, start, stop) in it for each one in use, then empty runs."""

    def run(_: int, experts: int, slots: int, count: int, cursors: int, runs: int, order: int) -> None:
        chosen, cursor, table = int64s(experts), int64s(cursors), int64s(runs)
        for expert in range(count):
            cursor[expert] = 0
        for slot in range(slots):
            cursor[chosen[slot]] += 1
        for index in range(3 * min(slots, count)):
            table[index] = 0
        index = start = 0
        for expert in range(count):
            size, cursor[expert] = cursor[expert], start
            if size:
                table[index], table[index + 1], table[index + 2] = expert, start, start + size
                index, start = index + 3, start + size
        for slot in range(slots):
            int64s(order)[cursor[chosen[slot]]] = slot
            cursor[chosen[slot]] += 1

    return run
