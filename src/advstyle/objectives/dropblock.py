"""DropBlock: Ghiasi, Lin and Le, "DropBlock: A Regularization Method for Convolutional Networks", NeurIPS 2018."""

import torch
from timm.layers import drop_block_2d
from torch import Tensor, nn

from advstyle.augment.sampling import sample_uniform
from advstyle.errors import InputError
from advstyle.layers.base import validate_range
from advstyle.objectives.base import OBJECTIVES, Batch, Objective, Task

RAMP_STEPS = 100


class DropBlockHook(nn.Module):
    """A forward hook that applies DropBlock to each sample with the given `probability`.

    Args:
        rate: The fraction of activations to drop.
        size: The side of a dropped block, in pixels of the feature map.
    """

    probability: Tensor

    def __init__(self, rate: float, size: int) -> None:
        super().__init__()
        self.rate = rate
        self.size = size
        self.register_buffer("probability", torch.zeros(()), persistent=False)

    def forward(self, stage: nn.Module, inputs: object, features: Tensor) -> Tensor:
        if not stage.training:
            return features
        if features.dim() != 4:
            raise InputError("`objective='dropblock'` needs a convolutional backbone.")
        height, width = features.shape[2:]
        # timm scales its rate as if no block were centered on the border, but samples centers there too.
        gamma_scale = max(1, height - self.size + 1) * max(1, width - self.size + 1) / (height * width)
        ones = torch.ones_like(features[:, :1], dtype=torch.float32)
        keep_mask = drop_block_2d(ones, self.rate, self.size, gamma_scale)
        is_selected = sample_uniform(keep_mask) < self.probability
        return features * torch.where(is_selected, keep_mask, 1.0).to(features.dtype)


@OBJECTIVES.register("dropblock")
class DropBlock(Objective):
    """The task's loss, with DropBlock after the first two of the backbone's last four stages.

    The fraction of affected samples increases linearly from 0 to 1 over the first `RAMP_STEPS` steps.

    Args:
        rate: The fraction of activations to drop.
        size: The side of a dropped block, in pixels of the feature map.
    """

    def __init__(self, model: nn.Module, task: Task, *, rate: float = 0.1, size: int = 7) -> None:
        super().__init__(model, task)
        self.hook = DropBlockHook(validate_range("rate", rate, 0, 1), int(validate_range("size", size, 1)))
        backbone = getattr(model, "backbone", model)
        stages = list(getattr(backbone, "feature_info", ()))[-4:-2]
        if not stages:
            raise InputError(f"`objective='dropblock'` finds no stages in `backbone={task.settings.backbone!r}`.")
        for stage in stages:
            backbone.get_submodule(stage["module"]).register_forward_hook(self.hook)

    def before_step(self, batch: Batch) -> None:
        self.hook.probability.copy_(batch.step / RAMP_STEPS)
