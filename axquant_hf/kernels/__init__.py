"""Multiply by a packed weight, and look up its rows, on the best kernel for the device."""

from .backends import history, kernel_name
from .ops import linear, lookup, routed

__all__ = ["history", "kernel_name", "linear", "lookup", "routed"]
