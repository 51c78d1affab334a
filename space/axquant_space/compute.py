"""Where models run: on one thread that visitors take turns at, or in ZeroGPU's worker.

One thread, because building a model changes PyTorch's global state, and because each thread that multiplies matrices
starts a pool of its own, and those would fight over the cores.
"""

import os
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, ParamSpec, TypeVar

from .messages import explain

P = ParamSpec("P")
T = TypeVar("T")

IS_ZERO_GPU = os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")
_thread = ThreadPoolExecutor(1, "compute")
submit = _thread.submit


def stream(task: Callable[P, Generator[T]], *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
    """Each step of `task` waits its turn, and runs only when its result is asked for: unread work is never done."""
    if IS_ZERO_GPU:
        with closing(_on_gpu(task, *args, **kwargs)) as results:
            for result in results:
                if isinstance(result, Exception):
                    raise result
                yield result
        return
    steps = task(*args, **kwargs)
    try:
        while (step := submit(lambda: next(steps, None)).result()) is not None:
            yield step
    finally:
        submit(steps.close)


def _on_gpu(task: Callable[..., Generator[T]], *args: Any, **kwargs: Any) -> Generator[T | Exception]:
    try:
        yield from task(*args, **kwargs)
    except Exception as error:  # of one that is raised, ZeroGPU passes on only the class's name
        yield ValueError(explain(error))


if IS_ZERO_GPU:
    import spaces  # the host installs it, and wants to see the decorator before the page starts

    _on_gpu = spaces.GPU(_on_gpu)
