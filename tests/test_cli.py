import io
import json
import subprocess
import sys

import pytest

from axquant_hf.cli import main


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def packed(run, tiny, tmp_path):
    run("quantize", tiny("qwen3_5_moe"), "-o", tmp_path / "out", "--method", "rtn", "--override", "*.down_proj=6:32")
    return tmp_path / "out"


def test_plan_and_inspect_agree(run, tiny, packed):
    planned = json.loads(run("plan", tiny("qwen3_5_moe"), "--override", "*.down_proj=6:32", "--json").out)
    found = json.loads(run("inspect", packed, "--json").out)
    assert (planned["modules"], planned["nbytes"]) == (found["modules"], found["nbytes"])
    assert (planned["method"], found["method"]) == ("gptq", "rtn")
    table = run("inspect", packed).out
    assert ["expert", "6", "32", "2", "131,072", "114.7", "kB"] in [line.split() for line in table.splitlines()]
    assert "Kernel on" in table


def test_flags_change_a_recipe(run, tiny):
    settings = json.loads(
        run("plan", tiny("llama"), "--recipe", "axq-6bit", "--bits", 5, "--override", "head=8", "--json").out
    )["settings"]
    assert (settings["bits"], settings["method"]) == (5, "rtn")
    assert settings["overrides"] == {"embedding": 8, "router": 8, "head": {"bits": 8}}


def test_eval_prints_json_or_a_table(run, tiny, packed, tmp_path):
    (tmp_path / "text").write_text("Some words to score. " * 10)
    words = ("eval", packed, "--base", tiny("qwen3_5_moe"), "--text", tmp_path / "text", "--window", 32, "--windows", 0)
    score = json.loads(run(*words, "--json").out)
    assert score["kl"] > 0 and score["windows"] == 6
    assert f"{score['kl']:.4f}" in run(*words).out


def test_chat_takes_turns_and_names_the_kernel(run, packed, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\nAnd then?\n"))
    shown = run("chat", packed, "--max-new-tokens", 4)
    assert shown.err.count("[4 tokens") == 2 and "kernel]" in shown.err


def test_chat_in_mlx_gives_the_same_reply(run, tiny, tmp_path):
    pytest.importorskip("mlx_lm")
    run("quantize", tiny("qwen2"), "-o", tmp_path / "out", "--method", "rtn", "--dtype", "float32")
    words = ("chat", tmp_path / "out", "-p", "Hello", "--max-new-tokens", 8)
    reply = run(*words, "--mlx").out
    assert reply.strip() and reply == run(*words).out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("inspect", "./nowhere"), "./nowhere is not a folder"),
        (("plan", "{packed}"), "already quantized"),
        (("quantize", "{base}", "-o", "{packed}"), "is not empty"),
        (("quantize", "{base}", "-o", "{packed}2", "--bits", "7"), "not 7"),
        (("quantize", "{base}", "-o", "{packed}2", "--device", "gpu"), "'gpu' is not available"),
        (("quantize", "{base}", "-o", "{packed}2", "--max-shard-size", "big"), "shard size"),
        (("eval", "{packed}", "--base", "{base}", "--text", "[red]absent"), "[red]absent is neither"),
        (("chat", "acme/absent"), "acme/absent"),
    ],
)
def test_errors_are_short(run, hub, tiny, packed, words, message):
    shown = run(*(word.format(packed=packed, base=tiny("llama")) for word in words), status=1)
    assert message in shown.err and "Traceback" not in shown.err and len(shown.err) < 600 and not shown.out


def test_optimum_cli_runs_the_same_commands(run, tiny):
    pytest.importorskip("optimum.commands.optimum_cli")
    words = ["plan", str(tiny("llama")), "--bits", "3", "--json"]
    program = "from optimum.commands.optimum_cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "axquant", *words], capture_output=True, text=True, check=True
    )
    assert done.stdout == run(*words).out
