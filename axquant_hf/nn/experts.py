"""A mixture's experts as one stack for each projection, `[experts, out, in]`, whatever the family's own layout."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.reference import by_expert


class Stack(nn.Module):
    """One projection of all experts."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """Row `t` of `x` `[tokens, in]` through expert `experts[t]`."""
        out = self.multiply(x, experts)
        return out if self.bias is None else out + self.bias[experts]

    def multiply(self, x: Tensor, experts: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return (self.weight[experts] @ x[..., None])[..., 0]
        matrices = self.weight.unbind()  # indexing instead would give each expert a gradient the size of the stack
        return by_expert(x, experts, lambda rows, expert: F.linear(rows, matrices[expert]))


@dataclass(frozen=True)
class FusedLayout:
    """How Transformers keeps a family's experts: `gate_up_proj` and `down_proj`, each with an optional `_bias`."""

    transposed: bool
    interleaved: bool

    def split(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """One of Transformers' parameters as views under the stacks' names, such as `gate_proj.weight`."""
        fused, kind = (name.removesuffix("_bias"), "bias") if name.endswith("_bias") else (name, "weight")
        if self.transposed and kind == "weight":
            tensor = tensor.mT
        if fused != "gate_up_proj":
            return {f"{fused}.{kind}": tensor}
        gate, up = (tensor[:, ::2], tensor[:, 1::2]) if self.interleaved else tensor.tensor_split(2, 1)
        return {f"gate_proj.{kind}": gate, f"up_proj.{kind}": up}

    def join_gate_up(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.stack([gate, up], 2).flatten(1, 2) if self.interleaved else torch.cat([gate, up], 1)

    def join(self, name: str, stacks: dict[str, Tensor]) -> Tensor:
        """The inverse of `split`."""
        fused, kind = (name.removesuffix("_bias"), "bias") if name.endswith("_bias") else (name, "weight")
        if fused == "gate_up_proj":
            tensor = self.join_gate_up(stacks[f"gate_proj.{kind}"], stacks[f"up_proj.{kind}"])
        else:
            tensor = stacks[f"{fused}.{kind}"]
        return tensor.mT if self.transposed and kind == "weight" else tensor


class Experts(nn.Module):
    """Mixed into a family's own experts class, which still supplies the activation."""

    layout: FusedLayout
    fused_shapes: dict[str, torch.Size]  # Transformers' parameters, which the stacks replace
    has_gate: bool
    gate_proj: Stack
    up_proj: Stack
    down_proj: Stack
    act_fn: Any
    _apply_gate: Any
    _apply_post_expert_norm: Any
    shortcut: Any = None  # takes the module and `forward`'s arguments, and gives the result, or None to step aside

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.shortcut is not None and not torch.compiler.is_compiling():
            result = self.shortcut(self, hidden_states, top_k_index, top_k_weights)
            if result is not None:
                return result
        return self.through_stacks(hidden_states, top_k_index, top_k_weights)

    def through_stacks(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, top_k = top_k_index.shape
        x, experts = hidden_states.repeat_interleave(top_k, 0), top_k_index.flatten()
        if self.has_gate:
            x = self._apply_gate(self.layout.join_gate_up(self.gate_proj(x, experts), self.up_proj(x, experts)))
        else:
            x = self.act_fn(self.up_proj(x, experts))
        x = self.down_proj(x, experts)
        if getattr(self, "has_post_expert_norm", False):
            x = self._apply_post_expert_norm(x, experts)
        return (x.view(tokens, top_k, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


_FUSED = ("gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias", "down_proj", "down_proj_bias")


@cache
def _with_stacks(cls: type) -> type:
    return type(cls.__name__, (Experts, cls), {})


def split_experts(model: nn.Module) -> None:
    """Turn each module that follows Transformers' experts interface into `Experts`, in place."""
    found: list[Any] = [m for m in model.modules() if hasattr(m, "is_concatenated") and not isinstance(m, Experts)]
    for module in found:
        fused = {name: module._parameters.pop(name) for name in _FUSED if module._parameters.get(name) is not None}
        module.__class__ = _with_stacks(module.__class__)
        module.layout = FusedLayout(module.is_transposed, not module.is_concatenated)
        module.fused_shapes = {name: tensor.shape for name, tensor in fused.items()}
        module._is_hf_initialized = True  # the family's initialiser would look for the fused parameters
        parts = {
            part: view.contiguous()
            for name, tensor in fused.items()
            for part, view in module.layout.split(name, tensor.detach()).items()
        }
        for name in ("gate_proj", "up_proj", "down_proj"):
            if f"{name}.weight" in parts:
                module.add_module(name, Stack(parts[f"{name}.weight"], parts.get(f"{name}.bias")))


def join_experts(model: nn.Module) -> None:
    """Undo `split_experts`. The stacks must be in float."""
    found: list[Any] = [module for module in model.modules() if isinstance(module, Experts)]
    for module in found:
        parts = {name: tensor.detach() for name, tensor in module.named_parameters()}
        for name in [name for name, child in module.named_children() if isinstance(child, Stack)]:
            delattr(module, name)
        module.__class__ = type(module).__bases__[1]
        for name in module.fused_shapes:
            module.register_parameter(name, nn.Parameter(module.layout.join(name, parts).contiguous()))
