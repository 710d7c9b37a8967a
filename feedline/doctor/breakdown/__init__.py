"""Says where a step's time goes: by layer or module, with the backward pass and the optimiser."""

from feedline.doctor.breakdown.parts import break_down
from feedline.doctor.breakdown.timeline import REST

__all__ = ["REST", "break_down"]
