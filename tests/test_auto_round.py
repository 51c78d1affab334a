"""AutoRound, GPTQ and AWQ against a NumPy encoding of their definitions, and against auto-round itself."""

import json

import pytest
import torch
from foreign import edit_json, encode, gptq_layer, without_us
from safetensors.torch import load_file, save_file
from tiny import IDS, load, logits, tensors
from transformers import AutoModelForCausalLM

from axquant_hf import AXQuantConfig, quantize
from axquant_hf.checkpoint import Repository
from axquant_hf.formats import FORMATS, auto_round
from axquant_hf.nn import Packed

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
V2 = GPTQ | {"checkpoint_format": "gptq_v2"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}


def assert_reads_and_saves(packed, plain, saved):
    model = load(packed, AXQuantConfig(), dtype=torch.float32)
    torch.testing.assert_close(logits(model), logits(load(plain)), atol=1e-3, rtol=0)
    model.save_pretrained(saved)
    assert torch.equal(logits(load(saved, AXQuantConfig())), logits(model))
    return model


@pytest.mark.parametrize(
    ("settings", "layer"),
    [
        (GPTQ, {"zeros": (1, 15, 16), "less": 1}),
        (V2, {"zeros": (0, 15)}),
        (GPTQ | {"sym": True}, {"zeros": [8], "less": 1}),
        (GPTQ | {"sym": True}, {"zeros": [8]}),  # the new convention under the old label
        (V2 | {"sym": True}, {"zeros": [8], "less": 1}),  # and the reverse
        *((V2 | {"bits": bits}, {"bits": bits, "zeros": (0, 2**bits - 1)}) for bits in (2, 3, 5, 8)),
        (V2 | {"bits": 3, "desc_act": True}, {"bits": 3, "zeros": (0, 7), "act_order": True}),
        (GPTQ | {"group_size": 128, "desc_act": True}, {"group": 128, "zeros": (1, 16), "less": 1, "act_order": True}),
        (V2 | {"group_size": -1}, {"group": 2**20}),
        (AWQ, {"awq": True}),
        (AWQ | {"group_size": 128}, {"awq": True, "group": 128}),  # two groups of 192 columns, but not of 96
    ],
)
def test_gptq_and_awq(tiny, tmp_path, settings, layer):
    packed, plain = encode(
        tiny("llama", intermediate_size=192), tmp_path, gptq_layer(**layer), quantization_config=settings
    )
    assert_reads_and_saves(packed, plain, tmp_path / "saved")


@pytest.mark.parametrize("heads", [6, 48])
def test_packed_gates_narrower_than_a_word_of_zero_points(tiny, tmp_path, heads):
    packed, plain = encode(
        tiny("qwen3_5", linear_num_value_heads=heads), tmp_path, gptq_layer(), quantization_config=V2
    )
    model = assert_reads_and_saves(packed, plain, tmp_path / "saved")
    assert isinstance(model.model.layers[0].linear_attn.in_proj_a, Packed)


def test_experts_with_settings_and_orders_of_their_own_stay_packed(tiny, tmp_path):
    def layer(path, *rest):
        own = {"bits": 2, "group": 64, "zeros": (0, 3)} if ".experts.3." in path else {"act_order": ".5." in path}
        return gptq_layer(**own)(path, *rest)

    settings = V2 | {"dynamic": {r"+:.*experts\.3\..*": {"bits": 2, "group_size": 64}}}
    packed, plain = encode(tiny("qwen3_next"), tmp_path, layer, quantization_config=settings)
    model = assert_reads_and_saves(packed, plain, tmp_path / "saved")
    assert isinstance(model.model.layers[0].mlp.experts.up_proj, Packed)


def test_an_early_checkpoint_has_its_settings_in_a_side_file(tiny, tmp_path):
    packed, plain = encode(tiny("llama"), tmp_path, gptq_layer(zeros=(1, 15), less=1))
    with pytest.raises(ValueError, match=r"quantization_config in config\.json: it is missing"):
        load(packed)
    (packed / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "sym": False}))
    torch.testing.assert_close(logits(load(packed, dtype=torch.float32)), logits(load(plain)), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        ({"act_bits": 8}, "act_bits is 8"),
        ({"extra_config": {"lm_head": {"rotation_config": {"block": 32}}}}, "rotation_config"),
        ({"packing_format": "auto_round:llm_compressor"}, "Unknown packing"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ version 'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "Unknown packing 'marlin'"),
    ],
)
def test_other_schemes_are_refused(tiny, tmp_path, change, message):
    quantize(tiny("llama"), tmp_path, AXQuantConfig(format="auto-round"))
    edit_json(tmp_path / "config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(ValueError, match=message):
        load(tmp_path, AXQuantConfig())


@pytest.mark.parametrize(("symmetric", "packing"), [(True, "auto_round:auto_gptq"), (False, "auto_round")])
def test_the_settings_name_each_exception(tiny, tmp_path, symmetric, packing):
    overrides = {"*.0.*.k_proj": 16, "*.1.*.v_proj": 2}
    quantize(tiny("qwen2"), tmp_path, AXQuantConfig(format="auto-round", symmetric=symmetric, overrides=overrides))
    settings = json.loads((tmp_path / "quantization_config.json").read_text())
    assert settings == json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [settings[key] for key in ("bits", "group_size", "sym", "packing_format")] == [4, 128, symmetric, packing]
    assert {path: own["bits"] for path, own in settings["extra_config"].items()} == {
        "model.layers.0.self_attn.k_proj": 16,
        "model.layers.1.self_attn.v_proj": 2,
        "lm_head": 8,
    }
    assert (tensors(tmp_path)["model.layers.0.mlp.up_proj.qzeros"] == 0x77777777).all() == symmetric


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize(
    ("method", "check"),
    [("auto-round", "is_auto_round_available"), ("gptq", "is_gptqmodel_available"), ("awq", "is_gptqmodel_available")],
)
def test_a_format_stays_with_its_own_package(tmp_path, monkeypatch, method, check, is_installed):
    monkeypatch.setattr(auto_round, check, lambda: is_installed)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": method}}))
    assert FORMATS["auto-round"].has_own_loader(Repository(tmp_path)) == is_installed


@pytest.mark.parametrize(
    ("widths", "exception", "is_left"),
    [
        ({"hidden_size": 512}, {}, True),
        ({"hidden_size": 576}, {}, False),
        ({"n_embd": 1600}, {"bits": 8, "group_size": 128}, False),
        ({"hidden_size": 576}, {"group_size": 64}, True),
    ],
)
def test_short_groups_are_not_left_to_auto_round(tmp_path, monkeypatch, widths, exception, is_left):
    monkeypatch.setattr(auto_round, "is_auto_round_available", lambda: True)
    settings = {"quant_method": "auto-round", "group_size": 128, "extra_config": {"some.module": exception}}
    (tmp_path / "config.json").write_text(json.dumps(widths | {"quantization_config": settings}))
    assert FORMATS["auto-round"].has_own_loader(Repository(tmp_path)) == is_left


RUN_EACH = """
import pathlib, sys, torch, transformers
from safetensors.torch import load_file, save_file

root, found = pathlib.Path(sys.argv[1]), {}
for folder in sorted(root.glob("*/")):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    except ValueError:
        continue
    found[folder.name] = model(load_file(root / "ids")["ids"]).logits.detach().float()
save_file(found, root / "found")
"""


def test_auto_round_gives_the_same_logits(tiny, tmp_path):
    pytest.importorskip("auto_round.version")
    families = ("llama", "qwen2", "gpt2", "qwen3_next", "qwen3_5_moe", "granitemoe", "mixtral", "qwen3_5_moe_vision")
    overrides = {"*.1.*proj": {"bits": 3, "group_size": 32}, "*.0.*[cn]_proj": 16, "attention": 2}
    for index, family in enumerate((*families, "gpt_oss")):
        source = tiny(family, intermediate_size=192) if family == "llama" else tiny(family)
        quantize(
            source, tmp_path / family, AXQuantConfig(format="auto-round", symmetric=index % 2 == 0, overrides=overrides)
        )
    save_file({"ids": IDS}, tmp_path / "ids")
    without_us(RUN_EACH, tmp_path)
    found = load_file(tmp_path / "found")
    assert found.keys() == set(families)  # it would misread gpt-oss's experts, and so is made to raise
    for family in families:
        expected = logits(load(tmp_path / family, AXQuantConfig(), dtype=torch.float32))
        # It computes in 16 bits, which can tip a token over to another expert.
        assert (found[family] - expected).abs().amax(-1).quantile(0.8) < 0.1, family
    assert isinstance(AutoModelForCausalLM.from_pretrained(tmp_path / "gpt_oss").lm_head, Packed)
