"""The variants of AdvStyle in Zhang et al., "Adversarial Style Augmentation for Domain Generalization" (Table 5).

Each uses Eq. 8–10 of `advstyle.py` with a different scale. θ is the learned parameter, S is the standard deviation
of a statistic over the batch, and norms are over the channels:

    advstyle-pure        Σ = θ
    advstyle-direction   Σ = θ · ‖S‖ / ‖θ‖
    advstyle-intensity   Σ = S · ‖θ‖ / ‖S‖

By default they have no bound and no DSU calls. `AdvStyle.scales` computes all three.
"""

from typing import Any

from advstyle.layers.advstyle import AdvStyle
from advstyle.layers.methods import METHODS


@METHODS.register("advstyle-pure")
class PureAdvStyle(AdvStyle):
    """Eq. 8–10 as published: every call that perturbs is adversarial. It takes the arguments of `AdvStyle`."""

    def __init__(self, channels: int, p: float = 0.5, **options: Any) -> None:
        defaults: dict[str, Any] = {"dsu_share": 0.0, "strength": None}
        super().__init__(channels, p, **(defaults | options))


@METHODS.register("advstyle-direction")
class DirectionAdvStyle(PureAdvStyle):
    """Learns the direction of Σ, and takes its norm from S. The authors' re-identification code uses this form."""

    needs_batch = True
    batch_std_component = "norm"


@METHODS.register("advstyle-intensity")
class IntensityAdvStyle(PureAdvStyle):
    """Learns the norm of Σ, and takes its direction from S."""

    batch_std_component = "direction"
