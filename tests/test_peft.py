"""LoRA through plain PEFT and `Trainer`."""

import pytest
import torch
import transformers as tf
from tiny import IDS, load, logits

from axquant_hf import AXQuantConfig, inspect

peft = pytest.importorskip("peft")


def train(model, folder):
    arguments = tf.TrainingArguments(
        folder,
        max_steps=3,
        learning_rate=1e-2,
        gradient_checkpointing=True,
        logging_steps=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = tf.Trainer(model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}])
    trainer.train()
    model.eval()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("llama", format) for format in ("affine", "polar", "auto-round", "layer-mix")),
        ("qwen3_5_moe", "affine"),
        ("gpt2", "affine"),
    ],
)
def test_lora_trains_reloads_and_merges(tiny, tmp_path, family, format):
    load(tiny(family), AXQuantConfig(format=format)).save_pretrained(tmp_path / "base")

    def base():
        return load(tmp_path / "base", AXQuantConfig(), dtype=torch.float32)

    torch.manual_seed(0)
    model = peft.get_peft_model(base(), peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    losses = train(model, tmp_path / "run")
    assert losses[-1] < losses[0] - 0.1
    tuned = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")), tuned)
    torch.testing.assert_close(logits(load(tmp_path / "adapter", AXQuantConfig(), dtype=torch.float32)), tuned)

    merged = model.merge_and_unload()
    torch.testing.assert_close(logits(merged), tuned, atol=1e-3, rtol=0)
    merged.save_pretrained(tmp_path / "merged")
    assert {module.bits for module in inspect(tmp_path / "merged").modules if module.role == "attention"} == {16}
    torch.testing.assert_close(
        logits(load(tmp_path / "merged", AXQuantConfig(), dtype=torch.float32)), tuned, atol=1e-3, rtol=0
    )

    merged.dequantize().save_pretrained(tmp_path / "float")
    assert inspect(tmp_path / "float").format == "float"
    torch.testing.assert_close(logits(load(tmp_path / "float")), tuned, atol=1e-3, rtol=0)


@pytest.mark.parametrize("format", ["affine", "polar"])
def test_input_gradients_are_those_of_the_decoded_model(tiny, format):
    model = load(tiny("granitemoe"), AXQuantConfig(format=format), dtype=torch.float32)
    gradients = []
    for _ in range(2):
        inputs = model.model.embed_tokens(IDS).detach().requires_grad_()
        model(inputs_embeds=inputs, labels=IDS).loss.backward()
        gradients.append(inputs.grad)
        model = model.dequantize() if model.is_quantized else None
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("use_dora", [False, True])
def test_named_targets_beside_experts_with_a_float_head_and_a_safe_merge(tiny, tmp_path, use_dora):
    base = load(tiny("qwen3_5_moe"), AXQuantConfig(overrides={"head": 16}), dtype=torch.float32)
    targets = {"target_modules": ["q_proj", "gate_proj", "down_proj"], "exclude_modules": r".*\.experts\..*"}
    config = peft.LoraConfig(r=4, **targets, modules_to_save=["lm_head"], use_dora=use_dora, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    losses = train(model, tmp_path)
    assert losses[-1] < losses[0] - 0.1
    tuned = logits(model)
    torch.testing.assert_close(logits(model.merge_and_unload(safe_merge=True)), tuned, atol=1e-3, rtol=0)


@pytest.mark.parametrize("added", [0, 8])
def test_trainable_tokens_reach_a_tied_head(tiny, added):
    model = load(tiny("llama", tie_word_embeddings=True), AXQuantConfig(bits=8))
    model.resize_token_embeddings(model.config.vocab_size + added)
    assert set(model.all_tied_weights_keys) <= set(model.state_dict())
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5, 6]))
    assert hasattr(adapted.get_output_embeddings(), "token_adapter")
