"""Modules that hold packed weights."""

from .experts import Experts, Stack, join_experts, split_experts
from .modules import Packed, as_parameters, pack_module

__all__ = ["Experts", "Packed", "Stack", "as_parameters", "join_experts", "pack_module", "split_experts"]
