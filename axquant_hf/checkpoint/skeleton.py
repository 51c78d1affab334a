"""A model without its weights, built from the config alone."""

import copy
import re
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from ..nn import split_experts
from ..nn.experts import Stack
from .repository import Repository

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_BLOCKS = 1024
MAX_EXPERTS = 65536
MAX_DIMENSION = 2**24
_LIMITS = {
    re.compile(r"num_hidden_layers|num_layers|n_layers?|depth"): MAX_BLOCKS,
    re.compile(r"(num|n)_(local_|routed_)?experts"): MAX_EXPERTS,
    re.compile(r"partial_rotary_factor|rotary_pct"): 1,
    re.compile(r"\w*(_size|_dim|_heads)|n_embd|n_inner"): MAX_DIMENSION,
}


def check_limits(config: dict[str, Any]) -> None:
    """Refuse sizes that would take minutes or terabytes to build, even without weights."""
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith(("_config", "rope_parameters", "_attention")):
            check_limits(value)
        for pattern, limit in _LIMITS.items():
            if type(value) in (int, float) and value > limit and pattern.fullmatch(key):
                raise ValueError(f"config.json: {key} is {value}, above the limit of {limit}")


def parse_config(repository: Repository) -> PreTrainedConfig:
    model_type = repository.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise ValueError(f"config.json: Transformers has no model type {model_type!r}, and remote code is never run")
    check_limits(repository.config)
    try:
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(repository.config))
    except Exception as error:  # each config class validates in its own way
        raise ValueError(f"config.json: {error}") from error


def choose_class(config: PreTrainedConfig, with_vision: bool) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The class that holds all of a checkpoint, and the part of the config that it takes."""
    if with_vision and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config
    for candidate in (config.get_text_config(), config):
        if type(candidate) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return MODEL_FOR_CAUSAL_LM_MAPPING[type(candidate)], candidate
    raise ValueError(f"config.json: {config.model_type} is not a causal language model")


def without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for key in ("quantization", "quantization_config", "transformers_weights"):
            part.__dict__.pop(key, None)
    return config


def parse_dtype(dtype: object) -> torch.dtype:
    parsed = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(parsed, torch.dtype) or parsed not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be bfloat16, float16 or float32, not {dtype!r}")
    return parsed


def build_skeleton(cls: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The float model on the meta device, with its experts split into stacks."""
    config = without_quantization(config)
    for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    try:
        with torch.device("meta"), no_init_weights():
            model = cls._from_config(config, dtype=dtype)
    except Exception as error:  # a model's constructor fails in its own way on values that do not fit together
        raise ValueError(f"config.json does not describe a valid {cls.__name__}: {error}") from error
    split_experts(model)
    _check_routing(model)
    if kept := model._get_dtype_plan(dtype):
        pattern = re.compile("|".join(kept))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if pattern.search(name):
                tensor.data = tensor.data.float()
    return model.eval().requires_grad_(False)


def _check_routing(model: PreTrainedModel) -> None:
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    for count in {len(module.weight) for module in model.modules() if isinstance(module, Stack)}:
        if chosen is not None and not 0 < chosen <= count:
            raise ValueError(f"config.json: num_experts_per_tok is {chosen}, and there are {count} experts")
