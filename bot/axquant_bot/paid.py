"""Hand a job to Hugging Face Jobs, under the operator's cap, and wait for its outcome."""

import os

from huggingface_hub import HfApi, JobInfo, get_token
from pydantic import TypeAdapter

from .checkout import Origin
from .hub import logger, patient
from .jobs import Job, Outcome
from .ledger import Ledger, Records, this_month
from .settings import Settings, digest

IMAGE = "python:3.12"
_LABEL = "axquant-bot"
POLL_SECONDS = 30
# Every value arrives through the environment or as an argument, never as script text.
_SCRIPT = """set -eu
git clone --quiet -- "$GIT_URL" checkout
cd checkout
git checkout --quiet "$GIT_COMMIT"
pip install --quiet --editable ".[bot]"
exec axquant-bot run "$@"
"""


def reserve(job: Job, settings: Settings, is_dry_run: bool) -> None:
    """Count the job against the cap. The ledger settles races; the Hub's own count survives the ledger's loss."""
    paid, ledger, owner = settings.runners.paid, Ledger.of(settings), job.repo.split("/")[0]
    if not paid.max_per_month or job.base.billions > paid.max_billions:
        raise PermissionError("runners.paid in the config does not allow a paid job of this size")
    if ledger.remote is None:
        raise PermissionError("Paid jobs need the ledger, which counts them")

    def count(records: Records) -> None:
        used = max(records.paid_jobs.get(this_month(), 0), len(_of_this_month(owner)))
        if used >= paid.max_per_month:
            raise PermissionError(f"This month's paid jobs are used up: {used} of {paid.max_per_month}")
        records.paid_jobs[this_month()] = used + 1

    if _running(owner, _name(job, is_dry_run)) is None:  # one that outlived its runner is not paid for twice
        ledger.update("Reserve a paid job", count)


def run_paid(job: Job, origin: Origin, settings: Settings, is_dry_run: bool) -> Outcome:
    """The remote job reads the config of the pinned commit. It has no git credentials, so this one keeps the ledger."""
    owner = job.repo.split("/")[0]
    arguments = [job.base.id, "--revision", str(job.base.commit), "--recipe", job.recipe, "--json", "--no-ledger"]
    arguments += ["--config", os.path.relpath(settings.path), *["--dry-run"] * is_dry_run]
    remote = _launch(owner, _name(job, is_dry_run), arguments, origin, settings)
    logger.info("Waiting for %s", remote.url)
    stage = patient(HfApi().wait_for_job)(remote.id, namespace=owner, poll_interval=POLL_SECONDS).status.stage
    lines = patient(lambda: list(HfApi().fetch_job_logs(job_id=remote.id, namespace=owner)))()
    for line in reversed(lines):
        if line.startswith('{"status":'):
            return TypeAdapter(Outcome).validate_json(line)
    return Outcome("failed", f"{remote.url} ended as {stage} without an outcome")


def _name(job: Job, is_dry_run: bool) -> str:
    return digest([job.repo, job.base.fingerprint, is_dry_run])


@patient
def _ours(owner: str) -> list[JobInfo]:
    return [each for each in HfApi().list_jobs(namespace=owner) if _LABEL in (each.labels or {})]


def _of_this_month(owner: str) -> list[JobInfo]:
    return [each for each in _ours(owner) if (each.labels or {}).get("month") == this_month()]


def _running(owner: str, name: str) -> JobInfo | None:
    alive = (each for each in _ours(owner) if each.status.stage in ("SCHEDULING", "RUNNING"))
    return next((each for each in alive if (each.labels or {})[_LABEL] == name), None)


@patient
def _launch(owner: str, name: str, arguments: list[str], origin: Origin, settings: Settings) -> JobInfo:
    return _running(owner, name) or HfApi().run_job(
        image=IMAGE,
        command=["bash", "-c", _SCRIPT, "bash", *arguments],
        env={"GIT_URL": origin.url, "GIT_COMMIT": origin.commit},
        secrets={"HF_TOKEN": get_token()},
        flavor=settings.runners.paid.flavor,
        timeout=round(3600 * settings.runners.paid.hours),
        labels={_LABEL: name, "month": this_month()},
        namespace=owner,
    )
