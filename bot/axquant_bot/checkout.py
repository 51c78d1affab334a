"""Where this code came from, so that a card can say how to install exactly that."""

import json
import re
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import git

from .hub import logger
from .settings import Settings

DISTRIBUTION = "axquant-hf"
_ROOT = Path(__file__).resolve().parents[2]
_SSH = re.compile(r"^(?:ssh://(?:[^/@]*@)?([^/:]+)(?::\d+)?/|[^/@:]+@([^/:]+):)")
_HTTPS = re.compile(r"https://(?:[^/]*@)?([\w.-]+(?::\d+)?/[\w./~-]+)")


@dataclass(frozen=True)
class Origin:
    url: str
    commit: str

    @property
    def requirement(self) -> str:
        return f"{DISTRIBUTION} @ git+{self.url}@{self.commit}"


def origin_of(folder: Path) -> str | None:
    """The `origin` of the checkout that holds `folder`."""
    try:
        with git.Repo(folder, search_parent_directories=True) as repo:
            return repo.remote().url
    except (git.GitError, ValueError):
        return None


def public_url(remote: str) -> str | None:
    """A git remote as anyone can fetch it: over HTTPS, and without the credentials that it may hold."""
    match = _HTTPS.fullmatch(_SSH.sub(r"https://\1\2/", remote))
    return f"https://{match[1]}" if match else None


def find_origin(settings: Settings) -> Origin | None:
    if (_ROOT / ".git").exists():
        with git.Repo(_ROOT) as repo:
            remote, commit = origin_of(_ROOT), repo.head.commit.hexsha
            if repo.git.diff("HEAD", "--name-only", "--", "axquant_hf", "templates"):
                logger.warning("The checkout has changes that its commit, which the card names, lacks")
    else:
        record = json.loads(distribution(DISTRIBUTION).read_text("direct_url.json") or "{}")
        remote, commit = record.get("url"), record.get("vcs_info", {}).get("commit_id")
    url = public_url(settings.git_url or remote or "")
    return Origin(url, commit) if url and commit else None


def require_origin(settings: Settings) -> Origin:
    if (origin := find_origin(settings)) is None:
        raise ValueError(
            "Cards install this package from your git repository at a pinned commit. "
            "Run the bot from a clone of your fork, or set git_url in the config"
        )
    if not settings.git_url and _is_unpushed():
        raise ValueError(f"Cards would install commit {origin.commit[:12]}, which is not on your remote. Push it first")
    return origin


def _is_unpushed() -> bool:
    """As far as the clone knows: a checkout of a tag has no remote branches to ask."""
    if not (_ROOT / ".git").exists():
        return False
    with git.Repo(_ROOT) as repo:
        return bool(repo.git.branch("--remotes")) and not repo.git.branch("--remotes", "--contains", "HEAD")
