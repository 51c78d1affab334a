"""A model's logits a few positions at a time: for a whole window they can take gigabytes."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

_SLICE = 2**24  # logits at once


class _Output:
    """Stands for the output of a model's body: the hidden states, and nothing under any other name."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> Any:
        return None


def hidden_states(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """What the head is given: `[batch, tokens, hidden]`."""
    body = model.get_decoder() if model.base_model is model else model.base_model
    return body(input_ids=ids, use_cache=False)[0]


def logits_of(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """`[tokens, hidden]` to `[tokens, vocabulary]`. `model` must be the caller's own, since its body is bypassed.

    Families scale or cap their logits in the model's `forward`, so that runs rather than the head alone.
    """
    bodies = {model.base_model, model.get_decoder()} - {model}
    for module in bodies:
        module.forward = lambda *args, **kwargs: _Output(hidden[None])
    try:
        return model(inputs_embeds=hidden[None], use_cache=False).logits[0]
    finally:
        for module in bodies:
            del module.forward


def logits_in_slices(model: PreTrainedModel, hidden: Tensor) -> Iterator[Tensor]:
    for rows in hidden.split(max(1, _SLICE // model.config.get_text_config().vocab_size)):
        yield logits_of(model, rows)
