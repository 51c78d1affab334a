"""Load and produce quantized checkpoints in Transformers. Importing the package is what enables the formats."""

from . import hook
from .config import AXQuantConfig
from .evaluation import Evaluation, evaluate
from .inspection import inspect
from .kernels import kernel_name
from .pipeline import plan, quantize
from .planning import ModulePlan, Plan
from .planning.recipes import recipe_names
from .progress import Cancelled, Progress

__version__ = "0.1.0"
__all__ = [
    "AXQuantConfig",
    "Cancelled",
    "Evaluation",
    "ModulePlan",
    "Plan",
    "Progress",
    "evaluate",
    "inspect",
    "kernel_name",
    "plan",
    "quantize",
    "recipe_names",
]

hook.install()
