"""Ways of choosing codes, scales and biases on a grid."""

from .gptq import GPTQ
from .job import Cost, Job, Method, Piece
from .rtn import RTN

METHODS: dict[str, Method] = {"rtn": RTN, "gptq": GPTQ}

__all__ = ["METHODS", "Cost", "Job", "Method", "Piece"]
