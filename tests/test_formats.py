"""What holds for every format: the reference checkpoints, round trips, sizes, and whose checkpoint is whose."""

import pytest
import torch
from safetensors.torch import load_file
from tiny import assert_same_tensors, auto_class, load, logits, tensors

from axquant_hf import AXQuantConfig, inspect, plan, quantize
from axquant_hf.nn import Packed

FIXTURES = {
    "polar": "llama-dunder-codes-q4 llama-engine-mixed llama-hlwq-q5 llama-multi-q3 qwen3_5-unified "
    "qwen3_5-unified-composite",
    "auto-round": "llama-asym-4bit llama-awq-sym llama-mixed-asym llama-mixed-sym llama-partial-group qwen3-next-2bit",
    "layer-mix": "qwen2-double-quant qwen2-layer-mix qwen2-layer-mix-mlx qwen2-no-perm qwen2-two-band",
}
SETTINGS = {
    "affine": {"bits": 4},
    "polar": {"bits": 3, "overrides": {"attention": 5, "*.1.*proj": {"bits": 7, "group_size": 32}}},
    "auto-round": {"bits": 3, "overrides": {"attention": 8, "*.1.*proj": {"bits": 2, "group_size": 32}}},
    "layer-mix": {"bits": 4, "overrides": {"*.1.*proj": {"bits": 2, "group_size": 64}}},
}
MODELS = [
    *((family, {}) for family in ("qwen2", "qwen3_5_moe", "gpt_oss", "granitemoe", "gpt2", "qwen3_5_moe_vision")),
    ("llama", {"intermediate_size": 80}),
    ("mixtral", {"intermediate_size": 192}),
]


@pytest.mark.parametrize("name", [f"{format}/{name}" for format, names in FIXTURES.items() for name in names.split()])
def test_reference_checkpoints_give_their_logits_and_save_unchanged(shared, tmp_path, name):
    folder = shared / "fixtures" / name
    expected = load_file(folder / "expected.safetensors")
    model = load(folder, AXQuantConfig(), dtype=torch.float32)
    found = logits(model, expected["input_ids"].long())
    torch.testing.assert_close(found, expected.get("logits_unrounded", expected["logits"]), atol=1e-3, rtol=0)
    assert model.config.quantization_config.format == name.partition("/")[0]
    assert isinstance(model.get_submodule("model.layers.0.mlp.experts.up_proj" if "next" in name else MLP), Packed)

    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, AXQuantConfig()), expected["input_ids"].long()), found)


MLP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(("family", "changes"), MODELS)
@pytest.mark.parametrize("format", FIXTURES)
def test_round_trip(tiny, tmp_path, format, family, changes):
    source, config = tiny(family, **changes), AXQuantConfig(format=format, **SETTINGS[format])
    model = auto_class(family).from_pretrained(source, quantization_config=config)
    model.save_pretrained(tmp_path / "first")
    again = auto_class(family).from_pretrained(tmp_path / "first", quantization_config=AXQuantConfig())
    assert torch.equal(logits(again), logits(model))

    again.save_pretrained(tmp_path / "second", max_shard_size="100KB")
    assert_same_tensors(tmp_path / "first", tmp_path / "second")
    quantize(source, tmp_path / "streamed", config)
    assert_same_tensors(tmp_path / "first", tmp_path / "streamed")

    planned, found = plan(source, config), inspect(tmp_path / "second")
    assert planned.nbytes == found.nbytes == sum(tensor.nbytes for tensor in tensors(tmp_path / "first").values())
    assert planned.modules == found.modules
