"""Transformers' own dynamic cache, for steps that cannot stop between blocks to call a layer of another class."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from . import caches
from .step import Call
from .structure import Attention, Decoder


def layers_of(decoder: Decoder, call: Call) -> list[Any] | None:
    """A layer for each block, or None if any is of a kind, or in a state, that a step may not update by itself."""
    layers, batch = call.cache.layers[: len(decoder.blocks)], call.batch
    for block, layer in zip(decoder.blocks, layers, strict=True):
        mixer = block.mixer
        if isinstance(mixer, Attention):
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or getattr(layer, "record_past", False):
                return None
            stored = min(call.past, layer.sliding_window - 1) if layer.is_sliding else call.past
            states, dtypes = (layer.keys, layer.values), (decoder.dtype, decoder.dtype)
            if any(state is None or state.shape != (batch, mixer.kv_heads, stored, mixer.head_dim) for state in states):
                return None
        elif pair := caches.delta_states(layer, mixer, batch):
            states, dtypes = pair, (decoder.dtype, torch.float32)
        else:
            return None
        if any(s.dtype != dtype or s.device != decoder.device for s, dtype in zip(states, dtypes, strict=True)):
            return None
    return layers


def finish(layers: list[Any]) -> None:
    """Count the token that a step has added, and drop what has left a sliding window."""
    for layer in layers:
        if isinstance(layer, DynamicSlidingWindowLayer):
            layer.cumulative_length += 1
            if layer.cumulative_length >= layer.sliding_window:
                layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]
    caches.count_token([layer for layer in layers if not isinstance(layer, DynamicLayer)])
