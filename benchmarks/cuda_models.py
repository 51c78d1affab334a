"""Models with random weights to time on a GPU. They are made on the device, in seconds."""

from dataclasses import replace
from typing import Any

import cpu_models
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from axquant_hf.nn import split_experts
from axquant_hf.packed import AffineGrid, Grid, PackedWeight, PolarGrid

SHAPES = {"9B": "qwen3_5_text", "35B-A3B": "qwen3_5_moe_text"}  # each config's defaults are that model's shape
TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "head_dim": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "intermediate_size": 256,
    "num_experts": 16,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}


def random_weight(grid: Grid, shape: tuple[int, ...], device: torch.device) -> PackedWeight:
    row = cpu_models.random_weight(grid, (1, shape[-1])).to(device)
    band = row.bands[0].map_rows(lambda tensor: tensor.expand(*shape[:-1], -1).clone())
    band.codes.random_(-(2**31), 2**31)
    return replace(row, bands=(band,))


def _fill(model: Any, device: torch.device) -> Any:
    """Give values to whatever is still on the meta device."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_meta:
                values = torch.empty_like(parameter, device=device).normal_(0, 0.01)
                module._parameters[name] = nn.Parameter(values, requires_grad=False)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model.to(device).eval()


class Int4(nn.Module):
    """PyTorch's own int4 kernel for CUDA, which torchao and HQQ use, in groups of 64."""

    def __init__(self, rows: int, columns: int, device: torch.device) -> None:
        super().__init__()
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=device)
        self.register_buffer("codes", torch._convert_weight_to_int4pack(codes, 8))
        self.register_buffer("statistics", (2e-3 * torch.randn(columns // 64, rows, 2, device=device)).bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x.flatten(0, -2), self.codes, 64, self.statistics).unflatten(0, x.shape[:-1])


def _int4(rows: int, columns: int, device: torch.device) -> nn.Module:
    return Int4(rows, columns, device) if device.type == "cuda" else cpu_models.Int4(rows, columns)


def _nf4(rows: int, columns: int, device: torch.device) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    linear = Linear4bit(columns, rows, False, torch.bfloat16, quant_type="nf4", device="meta")
    weight = 0.01 * torch.randn(rows, columns, dtype=torch.bfloat16, device=device)
    linear.weight = Params4bit(weight, requires_grad=False, quant_type="nf4", module=linear).to(device)
    return linear


PEERS = {"bf16": None, "PyTorch int4": _int4, "bitsandbytes NF4": _nf4}


def _grid(kind: str, path: str) -> Grid:
    """As the package would choose: wider codes for routers, the embedding and the head."""
    if kind == "polar":
        return PolarGrid(5, 128)
    bits = 8 if path.endswith(("mlp.gate", "shared_expert_gate")) else 4 if ".layers." in path else 6
    return AffineGrid(bits, 64, torch.bfloat16)


def build(kind: str, device: torch.device, tiny: bool, shape: str = "9B") -> Any:
    """`kind` is "affine", "polar" or one of `PEERS`."""
    with torch.device("meta"):
        config = AutoConfig.for_model(SHAPES[shape], **(TINY if tiny else {}))
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if kind not in PEERS:
        split_experts(model)
        model = cpu_models.packed(model, lambda path, size: random_weight(_grid(kind, path), size, device))
        # Under a faint embedding, random blocks amplify rounding until the fused step fails its check.
        (band,) = model.get_input_embeddings().packed.bands
        band.map_rows(lambda tensor: tensor.mul_(100) if tensor.is_floating_point() else tensor)
    elif make := PEERS[kind]:
        for path, module in list(model.named_modules()):
            if isinstance(module, nn.Linear) and module.out_features > 32:
                model.set_submodule(path, make(*module.weight.shape, device))
    return _fill(model, device)
