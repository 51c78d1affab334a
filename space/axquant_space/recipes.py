"""The recipes on offer: plain rounding at the usual widths, then the package's named ones."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from axquant_hf import AXQuantConfig

PLAIN: dict[str, dict[str, Any]] = {
    "affine-8bit": {"bits": 8},
    "affine-6bit": {"bits": 6},
    "affine-5bit": {"bits": 5},
    "affine-4bit": {"bits": 4},
    "affine-3bit": {"bits": 3},
    "polar-4bit": {"format": "polar", "bits": 4},
}


def names() -> list[str]:
    from axquant_hf import recipe_names

    return [*PLAIN, *(name for name in recipe_names() if name not in PLAIN)]


def config(name: str) -> "AXQuantConfig":
    from axquant_hf import AXQuantConfig

    if name not in names():  # `from_recipe` would take anything else for a path
        raise ValueError("Choose one of the listed recipes.")
    return AXQuantConfig(**PLAIN[name]) if name in PLAIN else AXQuantConfig.from_recipe(name)
