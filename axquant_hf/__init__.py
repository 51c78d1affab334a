"""Load and produce quantized checkpoints in Transformers. Importing the package is what enables the formats."""

from . import hook
from .benchmark import Speed, benchmark, device_name, peak_memory
from .config import AXQuantConfig
from .conversion import convert
from .evaluation import Evaluation, evaluate
from .inspection import inspect
from .kernels import kernel_name
from .nn.cache import PolarCache
from .pipeline import plan, quantize
from .planning import ModulePlan, Plan
from .planning.recipes import recipe_names
from .progress import Cancelled, Progress
from .resources import available_memory, choose_device, require_disk
from .resources import size as format_size
from .texts import read_text

__version__ = "0.1.0"
__all__ = [
    "AXQuantConfig",
    "Cancelled",
    "Evaluation",
    "ModulePlan",
    "Plan",
    "PolarCache",
    "Progress",
    "Speed",
    "available_memory",
    "benchmark",
    "choose_device",
    "convert",
    "device_name",
    "evaluate",
    "format_size",
    "inspect",
    "kernel_name",
    "peak_memory",
    "plan",
    "quantize",
    "read_text",
    "recipe_names",
    "require_disk",
]

hook.install()
