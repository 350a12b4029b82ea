"""What `find_origin` returns."""

from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["input", "weights", "forward", "backward"]
Cause = Literal["data", "math", "precision", "device", "compiler", "intermittent"]


@dataclass(frozen=True)
class Origin:
    """Where a NaN or Inf came from, as `find_origin` found it. Print it for the report. It holds no tensor.

    Attributes:
        found: Whether any replay ended in a non-finite loss or gradient. If not, the rest is None.
        phase: "input", "weights" (also a buffer, or a module's plain attribute), "forward" or "backward".
        op: The ATen operation, such as "aten.log". It is None, as the module and line are, if no eager
            replay failed.
        module: The qualified name of the innermost running module: "" for the model itself, and None
            outside the model.
        filename, lineno: The innermost line outside torch and gradsan. For "backward" it is the forward
            line that the operation derives from; for "input" and "weights", the first that reads the tensor.
        cause: "data" if the value was there before the step, "math" if the step fails in float64 too,
            "precision" if it does not, "device" if it does not fail on the CPU, "compiler" if it does not
            fail eagerly, or "intermittent" if identical replays disagree. It is None, and the text says why,
            if the value came from outside torch, the step could not be replayed in float64, or only torch's
            fused attention for `no_grad` fails.
    """

    found: bool
    phase: Phase | None = None
    op: str | None = None
    module: str | None = None
    filename: str | None = None
    lineno: int | None = None
    cause: Cause | None = None
    _text: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._text or repr(self)
