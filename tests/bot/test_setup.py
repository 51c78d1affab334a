"""The config file, the git URL and the workflows."""

import json
import os
import re
import subprocess
from pathlib import Path

import git
import pytest
import yaml
from axquant_bot import checkout
from axquant_bot.checkout import public_url
from axquant_bot.cli import _parser
from axquant_bot.settings import Settings, load_settings

import axquant_hf

ROOT = Path(__file__).resolve().parents[2]


def test_the_operators_config_names_recipes_that_exist():
    settings = load_settings(ROOT / "bot" / "config.yaml")
    assert settings.recipes
    for name in settings.recipes:
        axquant_hf.AXQuantConfig.from_recipe(settings.recipe(name)[1].file or name)


def test_the_docs_name_every_setting():
    page = (ROOT / "docs" / "bot.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}" not in page] == ["path"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected settings"),
        ("author: [a]", "author: no such setting"),
        ("max_jobs: 4\nmax_jobs: 400", "'max_jobs' is given twice"),
        ("max_jobs: 0", "max_jobs: .*1"),
        ("authors: Qwen, openai", "authors.0"),
        ("recipes: {a: {max_kl: .nan}}", "recipes.a.max_kl"),
        ("recipes: {a: {maxkl: 1}}", "recipes.a.maxkl: no such setting"),
        ("architectures: [*moe]", "not valid YAML"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, cause):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        load_settings(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(tmp_path, encoding):
    (path := tmp_path / "config.yaml").write_bytes(
        "authors: Qwen\r\nrecipes:\r\n  a: {max_kl: 5e-2}\r\n".encode(encoding)
    )
    settings = load_settings(path)
    assert (settings.authors, settings.recipes["a"].max_kl) == (["Qwen"], 0.05)


@pytest.mark.parametrize(
    ("remote", "url"),
    [
        ("git@example.org:me/fork.git", "https://example.org/me/fork.git"),
        ("ssh://git@example.org:2222/me/fork", "https://example.org/me/fork"),
        ("https://me:secret@example.org:8443/me/fork", "https://example.org:8443/me/fork"),
        ("/home/me/fork", None),
        ("file:///home/me/fork", None),
        ("forks.d/fork", None),
        ("https://example.org/me/$(fork)", None),
    ],
)
def test_the_install_url_is_public(remote, url):
    assert public_url(remote) == url


def run_step(tmp_path, job, **env):
    """Run a job's last step as GitHub would, with a command in the bot's place that prints its arguments."""
    step = yaml.safe_load((ROOT / ".github/workflows/bot.yml").read_text())["jobs"][job]["steps"][-1]
    (fake := tmp_path / "axquant-bot").write_text('#!/bin/sh\nprintf "%s\\0" "$@" > arguments; echo "[1]"\n')
    fake.chmod(0o755)
    files = {"GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "summary", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-e", "-c", step["run"]], cwd=tmp_path, env={**files, **env}, check=True)
    return (tmp_path / "arguments").exists() and _parser().parse_args(
        (tmp_path / "arguments").read_text().split("\0")[:-1]
    )


def test_the_workflow_passes_its_inputs_as_text(tmp_path):
    odd = '--paid "; echo $(id) #'
    assert not run_step(tmp_path, "watch")
    assert not run_step(tmp_path, "watch", HF_TOKEN="set").dry_run
    assert run_step(tmp_path, "watch", DRY_RUN="yes").dry_run
    routed = run_step(tmp_path, "watch", MODEL=odd, RECIPE=odd)
    assert (routed.model, routed.recipe) == (odd, odd)
    assert (tmp_path / "output").read_text().split() == ["jobs=[]", *["jobs=[1]"] * 3]
    ran = run_step(tmp_path, "publish", MODEL=odd, RECIPE=odd, COMMIT="abc", DRY_RUN="yes", BY_HAND=odd)
    assert (ran.model, ran.recipe, ran.revision, ran.dry_run, ran.retry, ran.paid) == (
        odd,
        odd,
        "abc",
        True,
        True,
        False,
    )


def test_the_matrix_has_the_keys_that_the_workflow_reads(operator):
    operator.release()
    (job,) = json.loads(operator.call("watch", "--json").out)
    assert set(re.findall(r"matrix\.job\.(\w+)", (ROOT / ".github/workflows/bot.yml").read_text())) == set(job)


def test_a_commit_that_nobody_can_fetch_is_not_pinned(tmp_path, monkeypatch):
    monkeypatch.setattr(checkout, "_ROOT", tmp_path)
    repo = git.Repo.init(tmp_path)
    repo.create_remote("origin", "https://example.org/me/fork")
    repo.git.update_ref("refs/remotes/origin/main", (pushed := repo.index.commit("First")).hexsha)
    settings = Settings(path=tmp_path / "config.yaml")
    assert checkout.require_origin(settings).commit == pushed.hexsha
    repo.index.commit("Second")
    with pytest.raises(ValueError, match="Push it first"):
        checkout.require_origin(settings)
