"""The one way in which kernels are launched."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, **constants, enable_fp_fusion=True)
