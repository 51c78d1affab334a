"""Choose one option for each item so that the losses are least and the sizes fit a budget."""

from collections.abc import Sequence

Option = tuple[float, float]  # size, loss


def solve(items: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """An index into each item's options. The smallest options must fit.

    Greedy steps along each item's convex hull are optimal until one does not fit; what room is left then goes to the
    best moves that still do, on the hull or off it.
    """
    chosen = [min(range(len(options)), key=options.__getitem__) for options in items]
    room = budget - sum(options[index][0] for options, index in zip(items, chosen, strict=True))
    moves = [_best_move(options, index, room) for options, index in zip(items, chosen, strict=True)]
    while (item := max(range(len(items)), key=moves.__getitem__, default=None)) is not None and moves[item][0] > 0:
        options, index = items[item], moves[item][1]
        if (growth := options[index][0] - options[chosen[item]][0]) <= room:
            chosen[item], room = index, room - growth
        moves[item] = _best_move(options, chosen[item], room)
    return chosen


def _best_move(options: Sequence[Option], current: int, room: float) -> tuple[float, int]:
    """The loss saved for each unit of size, and the option."""
    size, loss = options[current]
    larger = [(index, option) for index, option in enumerate(options) if 0 < option[0] - size <= room]
    return max((((loss - less) / (more - size), index) for index, (more, less) in larger), default=(0.0, current))
