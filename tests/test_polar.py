"""PolarQuant's files against a NumPy reading of their definition."""

import json

import numpy as np
import pytest
import torch
from foreign import derive, encode
from tiny import assert_same_tensors, load, logits, tensors

from axquant_hf import AXQuantConfig, plan, quantize
from axquant_hf.packed.lloyd_max import unconverged_centroids

DOWN = "model.layers.0.mlp.down_proj"


def decode(codes, norms, levels, columns):
    block = codes.shape[1] // norms.shape[1]
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)])
    blocks = norms[..., None].astype(np.float64) * levels[codes].reshape(*norms.shape, block)
    return (blocks @ signs / block**0.5).reshape(len(codes), -1)[:, :columns]


@pytest.mark.parametrize("bits", range(2, 9))
def test_the_engine_layout_is_written(tiny, tmp_path, bits):
    source = tiny("llama", intermediate_size=192)
    quantize(source, tmp_path, AXQuantConfig(format="polar", bits=bits))
    codes, norms, levels = (tensors(tmp_path)[f"{DOWN}.{leaf}"].numpy() for leaf in ("codes", "norms", "ct_scaled"))
    assert (codes.dtype, norms.dtype, levels.dtype) == (np.uint8 if bits <= 5 else np.int8, np.float16, np.float32)
    if bits <= 4:
        codes = np.concatenate([codes.reshape(128, 2, 64) & 15, codes.reshape(128, 2, 64) >> 4], 2)
    elif bits == 5:
        codes = np.unpackbits(codes, axis=1, bitorder="little").reshape(128, 256, 5) @ (1 << np.arange(5))
    matrix = decode(codes.astype(np.uint8).reshape(128, 256), norms, levels, 192)
    np.testing.assert_allclose(load(tmp_path).get_submodule(DOWN).packed.decode(), matrix, atol=1e-6)
    original = tensors(source)[f"{DOWN}.weight"].float().numpy()
    assert np.linalg.norm(matrix - original) / np.linalg.norm(original) < 1.7 / 2**bits


@pytest.mark.parametrize("bits", [2, 3, 6, 7])
def test_the_compact_layout_holds_the_same_codes_in_their_own_width(tiny, tmp_path, bits):
    source, compact = tiny("qwen3_5_moe"), AXQuantConfig(format="polar-compact", bits=bits)
    quantize(source, tmp_path / "engine", AXQuantConfig(format="polar", bits=bits))
    quantize(source, tmp_path / "compact", compact)
    model, stored = load(tmp_path / "compact"), tensors(tmp_path / "compact")
    assert torch.equal(logits(model), logits(load(tmp_path / "engine")))
    assert plan(source, compact).nbytes == sum(tensor.nbytes for tensor in stored.values())

    path = "model.layers.0.linear_attn.out_proj"
    codes, norms, levels = (stored[f"{path}.{leaf}"].numpy() for leaf in ("codes", "norms", "ct_scaled"))
    codes = np.unpackbits(codes, axis=1, bitorder="little").reshape(len(codes), -1, bits) @ (1 << np.arange(bits))
    expected = model.get_submodule(path).packed.decode()
    np.testing.assert_allclose(decode(codes, norms, levels, expected.shape[1]), expected, atol=1e-6)

    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tmp_path / "saved", tmp_path / "compact")
    assert AXQuantConfig.from_recipe(tmp_path / "saved/polar_config.json").format == "polar-compact"


def test_the_record_has_the_keys_of_a_published_one(tiny, tmp_path, shared):
    quantize(tiny("qwen3_5_moe"), tmp_path, AXQuantConfig(format="polar", bits=5))
    record = json.loads((tmp_path / "polar_config.json").read_text())
    sample = json.loads((shared / "samples/polar-config.qwen3.5-9b.json").read_text())
    assert record.keys() >= sample.keys() - {"results"} and record["default_bits"] == 5
    assert {f"{path}.codes" for path in record["layers"]} == {name for name in tensors(tmp_path) if "codes" in name}
    expert = record["layers"]["model.layers.1.mlp.experts.7.down_proj"]
    assert [expert[key] for key in sample["layers"]["lm_head"]] == [5, 64, 128, 128, 128]
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize(("bits", "top"), [(2, 1.510418), (3, 2.151947), (4, 2.754355), (6, 4.343381), (8, 5.045007)])
def test_the_implied_table_is_upstreams(bits, top):
    assert unconverged_centroids(bits)[-1].item() == pytest.approx(top, abs=2e-6)


@pytest.mark.parametrize("bits", range(2, 9))
def test_flat_streams_of_every_width(tiny, tmp_path, bits):
    def layer(path, rows, columns, rng):
        codes, norms = rng.integers(0, 2**bits, (rows, columns)), rng.uniform(0.1, 0.3, (rows, columns // 64))
        stream = np.packbits(codes[..., None] >> np.arange(bits if bits < 7 else 8)[::-1] & 1)
        parts = {"packed": stream, "norms": norms.astype(np.float16), "meta": np.array([*norms.shape, 64, codes.size])}
        matrix = decode(codes, parts["norms"], unconverged_centroids(bits).numpy() / 8, columns)
        return {f"weight__{leaf}": torch.from_numpy(part) for leaf, part in parts.items()}, matrix

    found, expected = (logits(load(folder, dtype=torch.float32)) for folder in encode(tiny("llama"), tmp_path, layer))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_codes_of_the_earlier_absmax_format_are_refused(tiny, tmp_path):
    stored = tensors(tiny("llama"))
    codes = stored.pop(f"{DOWN}.weight").to(torch.int8)
    folder = derive(tiny("llama"), tmp_path / "out", stored | {f"{DOWN}.codes": codes, f"{DOWN}.scales": torch.ones(1)})
    (folder / "polar_config.json").write_text("{}")
    with pytest.raises(ValueError, match=f"{DOWN}.norms is missing"):
        load(folder)
