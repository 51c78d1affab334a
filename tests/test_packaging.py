import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def test_the_wheel_lists_every_package():
    """An editable install finds a package that is not listed, so nothing else would notice."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(base).parts)
        for base, top in ((ROOT, "axquant_hf"), (ROOT / "bot", "axquant_bot"))
        for path in (base / top).rglob("*.py")
    }
    assert set(listed) == found | {"axquant_hf.templates", "optimum.commands.register"}
