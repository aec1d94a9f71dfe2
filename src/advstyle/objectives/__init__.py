"""Training objectives: the loss that a step minimizes. Each module defines one, which works with any style method."""

from advstyle.objectives.base import OBJECTIVES, Batch, Objective

__all__ = ["OBJECTIVES", "Batch", "Objective"]
