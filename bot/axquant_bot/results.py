"""What a run measured and from what: the provenance file of a repo, and a row of the index. Also the gate."""

from math import isfinite
from typing import Literal

from pydantic import BaseModel, ConfigDict

from .settings import Recipe

RESULT_FILE = "axquant_result.json"
MAX_RUNTIME_KL = 0.1  # between two runtimes on the same weights; a misread layout gives ten times that


class Measurement(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    perplexity: float
    base_perplexity: float
    kl: float
    top1: float
    window: int
    windows: int
    tokens_per_second: float
    peak_memory_bytes: int
    device: str
    mlx_kl: float | None  # mlx-lm against Transformers, where mlx-lm has the format and the architecture
    versions: dict[str, str]


class Result(Measurement):
    schema_version: Literal["axquant-bot.result.v1"]
    repo: str
    base: str
    base_commit: str | None
    base_fingerprint: str
    base_bytes: int
    license: str | None
    recipe: str
    recipe_digest: str | None
    format: str
    method: str
    parameters: int
    bits_per_weight: float
    bytes: int
    text: str
    text_sha256: str | None
    protocol: str
    install: str
    build: str  # equal for two runs that do the same work
    created: str

    def is_comparable(self, other: "Result") -> bool:
        fields = ("base_fingerprint", "text_sha256", "window", "windows")
        return all(getattr(self, name) == getattr(other, name) for name in fields)


def objections(measured: Measurement, limits: Recipe) -> list[str]:
    """The gate: why a result must not be published. It passes if there is no reason."""
    if broken := [f"{name} is {value}" for name, value in measured if isinstance(value, float) and not isfinite(value)]:
        return broken
    checks = (
        ("KL", measured.kl, limits.max_kl),
        ("perplexity over the base's", measured.perplexity / measured.base_perplexity, limits.max_perplexity_ratio),
        ("KL between mlx-lm and Transformers", measured.mlx_kl or 0, MAX_RUNTIME_KL),
    )
    return [f"{name} is {value:.4g}, above the limit of {limit:g}" for name, value, limit in checks if value > limit]
