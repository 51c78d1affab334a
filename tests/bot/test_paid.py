import os
import subprocess
import threading

import git
import pytest
from axquant_bot import paid
from loopback_hub import WRITE_TOKEN

ALLOWED = {"paid": {"max_billions": 1, "max_per_month": 2, "hours": 2, "flavor": "l4x1"}}


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(paid, "POLL_SECONDS", 0.01)


def run_paid(operator, model="acme/model"):
    return operator.call("run", model, "--recipe", "axq-6bit", "--paid")


def test_paid_jobs_are_off_by_default(operator):
    operator.release()
    assert "does not allow" in run_paid(operator).err and not operator.hub.jobs


def test_the_remote_outcome_is_recorded(operator, figures):
    figures["kl"] = 0.5
    operator.configure(runners=ALLOWED)
    operator.release()
    log = "Installing\n" + operator.run("--json", "--no-ledger").out
    operator.hub.run_job = lambda job: log
    assert "| KL | 0.5000 |" in run_paid(operator).out
    assert operator.ledger()["acme/model axq-6bit"]["status"] == "rejected"
    (job,) = operator.hub.jobs
    assert (job["flavor"], job["timeoutSeconds"], job.pop("secrets")) == ("l4x1", 7200, {"HF_TOKEN": WRITE_TOKEN})
    assert WRITE_TOKEN not in str(job)
    assert run_paid(operator).code == 1 and len(operator.hub.jobs) == 1


def test_the_remote_script_runs_the_pinned_commit(operator, tmp_path):
    operator.configure(runners=ALLOWED)
    base = operator.release()
    run_paid(operator)
    fork = git.Repo.init(tmp_path / "fork")
    pinned, _ = (fork.index.commit(message) for message in ("Pinned", "Later"))
    for name, script in {"pip": "true", "axquant-bot": 'git rev-parse HEAD; echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GIT_URL": fork.working_dir, "GIT_COMMIT": pinned.hexsha}
    commit, *arguments = subprocess.check_output(operator.hub.jobs[0]["command"], env=env, text=True).split()
    assert commit == pinned.hexsha and arguments[:4] == ["run", "acme/model", "--revision", base.sha]


def test_the_cap_outlasts_the_ledger(operator):
    operator.configure(runners=ALLOWED)
    operator.release()
    for _ in range(2):
        assert "without an outcome" in run_paid(operator).out
    assert "used up" in run_paid(operator).err
    operator.lose_ledger()
    assert "used up" in run_paid(operator).err and len(operator.hub.jobs) == 2


def test_a_lost_reply_does_not_start_a_second_job(operator, waits):
    operator.configure(runners=ALLOWED)
    operator.release()
    polled = threading.Event()
    operator.hub.run_job = lambda job: polled.wait(60) and '{"status":"done"}'
    operator.hub.fault("POST /api/jobs", 500, after=True)
    operator.hub.fault(r"GET /api/jobs/operator/\d", lambda request: polled.set())
    assert run_paid(operator).code == 0 and len(operator.hub.jobs) == 1
