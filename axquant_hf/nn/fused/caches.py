"""Reach into Transformers' cache layers, and leave them as its own code would."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from .structure import DeltaNet


def delta_states(layer: Any, mixer: DeltaNet, batch: int) -> tuple[Tensor, Tensor] | None:
    """The convolution's last inputs and the recurrent state, if a step may update both in place."""
    if type(layer) is not LinearAttentionLayer or layer.record_past or not layer.has_previous_state[0]:
        return None
    window, state, conv = layer.conv_states[0], layer.recurrent_states[0], mixer.module.conv1d
    fits = (
        state is not None
        and window.shape == (batch, conv.in_channels, *conv.kernel_size)
        and state.shape == (batch, mixer.value_heads, mixer.key_dim, mixer.value_dim)
        and window.is_contiguous()
        and state.is_contiguous()
    )
    return (window, state) if fits else None


def count_token(layers: list[Any]) -> None:
    """Later versions of Transformers count the tokens of linear-attention layers."""
    if layers and hasattr(layers[0], "cumulative_length_linear"):
        torch._foreach_add_([layer.cumulative_length_linear for layer in layers], 1)
