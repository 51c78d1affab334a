"""Ways of choosing codes, scales and biases on a grid."""

from .job import Cost, Job, Method, Piece
from .rtn import RTN

METHODS: dict[str, Method] = {"rtn": RTN}

__all__ = ["METHODS", "Cost", "Job", "Method", "Piece"]
