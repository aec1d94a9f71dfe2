"""The iterative form of adversarial style augmentation (the paper's Fig. 2)."""

from torch import nn

from advstyle.layers.advstyle import ascend, get_style_parameters
from advstyle.layers.base import validate_range
from advstyle.objectives.base import OBJECTIVES, Batch, Objective, Task


@OBJECTIVES.register("minimax")
class Minimax(Objective):
    """Alternates gradient ascent on the noise scale Σ with one descent step on the network, on the same batch.

    Every pass samples new noise. Σ is updated by plain gradient steps at the network's learning rate. With a style
    method that has no learned Σ, this equals the plain objective.

    Args:
        ascents: The number of ascent steps per batch.
    """

    def __init__(self, model: nn.Module, task: Task, *, ascents: int = 3) -> None:
        super().__init__(model, task)
        self.ascents = int(validate_range("ascents", ascents, 1))

    def trained_parameters(self) -> list[nn.Parameter]:
        style_parameters = set(get_style_parameters(self.model))
        return [parameter for parameter in super().trained_parameters() if parameter not in style_parameters]

    def before_step(self, batch: Batch) -> None:
        if get_style_parameters(self.model):
            ascend(self.model, lambda: self.forward(batch), batch.lr, self.ascents)
