"""The card's two pictures, as PNG."""

from collections import defaultdict
from io import BytesIO

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from axquant_hf import ModulePlan, Plan

from .results import Result

_INK, _ACCENT, _MUTED = "#1f2937", "#2563eb", "#9ca3af"
_FLOAT_COLOR = "#e5e7eb"
_WIDTH = 8.4  # inches


def bits_chart(plan: Plan) -> bytes:
    """A row for each role and a column for each block. A role outside the blocks fills its row."""
    cells: dict[str, dict[int | None, list[ModulePlan]]] = defaultdict(lambda: defaultdict(list))
    for module in plan.modules:
        cells[module.role][None if module.role == "vision" else module.block].append(module)
    blocks = 1 + max(block or 0 for row in cells.values() for block in row)
    figure = Figure(figsize=(_WIDTH, 1.0 + 0.34 * len(cells)), layout="constrained")
    axes, scale, colors = figure.subplots(), Normalize(2, 8), colormaps["YlGnBu"]
    for y, row in enumerate(cells.values()):
        for block, modules in row.items():
            bits = np.average([each.bits for each in modules], weights=[each.parameters for each in modules])
            is_float = not any(each.is_packed for each in modules)
            x, width = ((blocks - 1) / 2, blocks) if block is None else (block, 1)
            axes.barh(y, width, 1, x - width / 2, color=_FLOAT_COLOR if is_float else colors(scale(bits)), ec="white")
            if block is None or blocks <= 48:
                label = ("float" if width / blocks > 0.1 else "f") if is_float else f"{bits:.2g}"
                ink = "white" if bits > 5.2 and not is_float else _INK
                axes.text(x, y, label, ha="center", va="center", color=ink, size=7 if width / blocks < 0.05 else 9)
    axes.set_yticks(range(len(cells)), [role.replace("_", " ") for role in cells])
    axes.set_xticks(range(0, blocks, max(1, blocks // 12)))
    axes.set(xlim=(-0.5, blocks - 0.5), ylim=(len(cells) - 0.5, -0.5), xlabel="Layer", frame_on=False)
    axes.tick_params(length=0)
    figure.colorbar(ScalarMappable(scale, colors), ax=axes, label="Bits", pad=0.015, aspect=12).outline.set(lw=0)
    return _png(figure)


def size_chart(own: Result, others: list[Result]) -> bytes:
    """The base is a point too: it has the full size and a KL of zero."""
    figure = Figure(figsize=(_WIDTH, 3.2), layout="constrained")
    axes = figure.subplots()
    unit, name = (1e9, "GB") if own.base_bytes >= 1e9 else (1e6, "MB")
    points = [(own.base_bytes, 0.0, "base", _INK), *((each.bytes, each.kl, each.recipe, _MUTED) for each in others)]
    for nbytes, kl, label, color in (*points, (own.bytes, own.kl, f"{own.recipe} (this repo)", _ACCENT)):
        axes.scatter(nbytes / unit, kl, s=60, color=color, clip_on=False, zorder=3)
        ink = _ACCENT if color == _ACCENT else _INK
        axes.annotate(label, (nbytes / unit, kl), (7, 6), textcoords="offset points", color=ink, parse_math=False)
    axes.set_xlim(0, 1.12 * max(own.base_bytes, own.bytes) / unit)
    axes.set_ylim(0, 1.2 * max(1e-6, *(each.kl for each in (own, *others))))
    axes.set(xlabel=f"Size ({name})", ylabel="KL from the base (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color=_FLOAT_COLOR)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    figure.savefig(data := BytesIO(), format="png", dpi=160)
    return data.getvalue()
