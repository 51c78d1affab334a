"""Some formats keep the head in float, where it can hold a third of the bytes that a token reads."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import backends
from .watch import observed


def is_enabled() -> bool:
    return os.environ.get("AXQUANT_FUSED") != "0"


class FloatHead(nn.Linear):
    """For a few tokens, PyTorch's CPU product reads a 16-bit matrix several times more slowly than memory allows."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not torch.compiler.is_compiling() and input.is_cpu and is_enabled() and not observed(input.device):
            backend: Any = backends.backend_for("cpu")
            if hasattr(backend, "suits_floats") and backend.suits_floats(input, weight):
                out = backend.matmul_floats(input, weight)
                return out if self.bias is None else out + self.bias
        return super().forward(input)
