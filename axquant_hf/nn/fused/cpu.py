"""The decode step on the CPU: all blocks run as one program, with no Python between them."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from . import caches
from .cpu_blocks import Blocks, supports
from .step import Call
from .structure import Attention, Decoder

_LARGEST_BATCH = 64  # beyond it, PyTorch's dense products are quicker
_PROGRAMS_KEPT = 4


def build(decoder: Decoder) -> "CpuStep | None":
    return CpuStep(decoder) if supports(decoder) else None


class CpuStep:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._idle: dict[tuple[Any, ...], Blocks] = {}  # a thread takes out the one that it runs

    def __call__(self, call: Call) -> Tensor | None:
        decoder, batch, layers = self._decoder, call.batch, call.cache.layers
        states = self._states(call) if batch <= _LARGEST_BATCH else None
        if states is None:
            return None
        # Cache layers of other classes store new keys in their own way, so the program stops to call them.
        stops = tuple(index for index, each in enumerate(states) if each is None and not _is_plain(layers[index]))
        hidden = call.embeddings if call.ids is None else decoder.embedding.forward(call.ids)
        cos, sin = decoder.rotation(hidden, call.positions)
        key = (batch, cos.shape[-1], stops, torch.get_num_threads())
        if (blocks := self._idle.pop(key, None)) is None:
            with torch.inference_mode(False), torch.no_grad():
                blocks = Blocks(decoder, *key)
        blocks.set_inputs(hidden, cos, sin)
        result = self._run(blocks, call, states, stops)
        self._idle[key] = blocks
        for stale in list(self._idle)[:-_PROGRAMS_KEPT]:
            self._idle.pop(stale, None)
        return result

    def _states(self, call: Call) -> list[tuple[Tensor, Tensor] | None] | None:
        """Each delta net's states, and None for each attention block; or None if some layer does not suit."""
        decoder, batch = self._decoder, call.batch
        states: list[tuple[Tensor, Tensor] | None] = []
        for block, layer in zip(decoder.blocks, call.cache.layers, strict=False):
            mixer, pair = block.mixer, None
            if not isinstance(mixer, Attention):
                pair = caches.delta_states(layer, mixer, batch)
                suits = pair is not None and _holds(pair[0], decoder.dtype) and _holds(pair[1], torch.float32)
            elif _is_plain(layer):
                shape = (batch, mixer.kv_heads, call.past, mixer.head_dim)
                suits = _holds(layer.keys, decoder.dtype, shape) and _holds(layer.values, decoder.dtype, shape)
            else:
                suits = isinstance(layer, DynamicLayer)
            if not suits:
                return None
            states.append(pair)
        return states

    def _run(self, blocks: Blocks, call: Call, states: list[Any], stops: tuple[int, ...]) -> Tensor:
        layers, mask = call.cache.layers, None if call.mask is None else call.mask.long().contiguous()
        for index, pair in enumerate(states):
            if pair is not None:
                blocks.set_view(index, *(state.data_ptr() for state in pair))
            elif index not in stops:
                caches.extend(layers[index])
                blocks.set_view(index, *_view(layers[index].keys, layers[index].values, mask))
        blocks.run(0)
        for part, index in enumerate(stops, 1):
            new = [each.clone() for each in blocks.new_states[index]]
            keys, values = (each.to(new[0]).contiguous() for each in call.cache.update(*new, index))
            batch, heads, length, size = keys.shape
            if values.shape != keys.shape or (batch, heads, 1, size) != new[0].shape or length > call.past + 1:
                raise ValueError(f"The cache returned keys of shape {list(keys.shape)} for {list(new[0].shape)}")
            blocks.set_view(index, *_view(keys, values, mask))
            blocks.run(part)
        caches.count_token([layer for layer, pair in zip(layers, states, strict=False) if pair is not None])
        return blocks.output.to(self._decoder.dtype, copy=True)


def _is_plain(layer: Any) -> bool:
    return type(layer) is DynamicLayer


def _holds(tensor: Any, dtype: torch.dtype, shape: tuple[int, ...] | None = None) -> bool:
    ordinary = type(tensor) is Tensor and tensor.dtype == dtype and tensor.is_cpu and not tensor.requires_grad
    return ordinary and (shape is None or tensor.shape == shape)


def _view(keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[int, ...]:
    """In the order of the fields in `attention`. A layer may hold only the newest of the mask's positions."""
    (batch_stride, head_stride, _, _), length = keys.stride(), keys.shape[2]
    view = keys.data_ptr(), values.data_ptr(), batch_stride, head_stride, length
    return (*view, 0, 0) if mask is None else (*view, mask.data_ptr() + 8 * (mask.shape[1] - length), mask.shape[1])
