"""Guards the optimizers of code that is not edited. `block.py` is the place to start reading."""

from gradsan.protection.block import Protection, protect

__all__ = ["Protection", "protect"]
