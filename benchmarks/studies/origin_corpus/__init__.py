"""Small training steps with a known fault, and healthy ones that hold harmless non-finite values.

Each fault's line, phase and cause are model-labelled, from how the fault was built.
"""

from . import healthy, later, maths, systems, values
from .cases import FAULTS, HEALTHY

__all__ = ["FAULTS", "HEALTHY", "healthy", "later", "maths", "systems", "values"]
