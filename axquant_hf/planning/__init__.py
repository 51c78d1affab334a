"""Which modules a model has, and at what precision each is stored."""

from .record import FLOAT_BITS, ModulePlan, Plan
from .rules import Precision, resolve
from .sites import ROLES, Anatomy, Site

__all__ = ["FLOAT_BITS", "ROLES", "Anatomy", "ModulePlan", "Plan", "Precision", "Site", "resolve"]
