"""Stand-ins for a GPU: Triton's interpreter, its compiler without a driver, and graph capture."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

tl = triton.language
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_LAUNCH, _CALL = JITFunction.run, JITFunction.__call__


def _as_torch(handle):
    tensor = torch.from_numpy(np.array(handle.data))
    return tensor.view(torch.bfloat16) if handle.dtype.scalar == tl.bfloat16 else tensor


def _teach_bfloat16(patch):
    """The interpreter truncates to bfloat16 where a GPU rounds, and multiplies its bit patterns as integers."""
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def rounding_cast(self, source, target):
        if target.scalar == tl.bfloat16:
            return interpreter.TensorHandle(_as_torch(source).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(_as_torch(source).float().numpy(), tl.float32)
        return cast(self, source, target)

    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, *map(widen, (a, b)), *rest))

    def widen(handle):
        return rounding_cast(interpreter.interpreter_builder, handle, tl.float32)


def _check_bounds(patch, extents):
    """A stray access would go unnoticed here, and end the process on a GPU."""

    def checked(access, mask_at):
        def checked_access(self, pointers, *rest):
            used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)]
            assert not used.size or any(low <= used.min() and used.max() < high for low, high in extents)
            return access(self, pointers, *rest)

        return checked_access

    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
        patch.setattr(
            interpreter.InterpreterBuilder, name, checked(getattr(interpreter.InterpreterBuilder, name), mask_at)
        )


def _extent(tensor):
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()


@contextlib.contextmanager
def kernels_run():
    """Kernels run on `DEVICE`, interpreted if that is the CPU. New tensors there start as NaN."""
    if DEVICE.type == "cuda":
        yield
        return
    extents, rewritten = [], {}

    def interpreted(function):
        return rewritten.get(function.fn) or rewritten.setdefault(
            function.fn, interpreter.InterpretedFunction(function.fn)
        )

    def run(function, *arguments, **options):
        extents[:] = [_extent(leaf) for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        if "record" in function.arg_names:  # these kernels follow addresses; only null ones are known to be wrong
            extents.append((2**24, 2**63))
        scope = interpreter._patch_lang(tl.standard.sigmoid.fn)  # for the helpers that Triton itself writes in Triton
        try:
            with np.errstate(all="ignore"):
                return interpreted(function).run(*arguments, **options)
        finally:
            scope.restore()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        patch.setattr(
            JITFunction, "__call__", lambda self, *args, **kwargs: interpreted(self).rewrite()(*args, **kwargs)
        )
        patch.setattr(
            interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
        )
        _teach_bfloat16(patch)
        _check_bounds(patch, extents)
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def kernels_compile(capability):
    """Each launch compiles its kernel for a GPU, with the arguments as given, and runs nothing. Yields the binaries."""
    binaries = []
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def run(function, *arguments, warmup, **options):
        binaries.append(_LAUNCH(function, *arguments, warmup=True, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(JITFunction, "__call__", _CALL)
        patch.setattr(JITFunction, "run", run)
        yield binaries


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operator.tags)
        if operator == torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        assert not waits and operator != torch.ops.aten.lift_fresh.default, f"{operator} cannot be captured"
        results = operator(*arguments, **(options or {}))

        def again():
            for old, new in zip(
                tree_leaves(results), tree_leaves(operator(*arguments, **(options or {}))), strict=True
            ):
                old.copy_(new)

        if not operator.is_view:
            self.steps.append(again)
        return results


def capture(function, device):
    """Like a CUDA graph: the Python runs once, and a replay repeats its operations on the same memory and scalars."""
    recorder, launch = _Recorder(), JITFunction.run

    def record(kernel, *arguments, **options):
        recorder.steps.append(lambda: launch(kernel, *arguments, **options))

    def replay():
        with _disable_current_modes(), torch.no_grad():
            for step in recorder.steps:
                step()
        return out

    with pytest.MonkeyPatch.context() as patch, recorder:
        patch.setattr(JITFunction, "run", record)
        out = function()
    return replay
