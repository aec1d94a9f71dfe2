"""The objective of the `finetune` recipe: each image appears twice in a batch, clean and strongly augmented."""

import torch
from torch import Tensor, nn

from advstyle.augment import photometric
from advstyle.augment.sampling import apply_with_probability
from advstyle.augment.style import apply_styles
from advstyle.objectives.base import OBJECTIVES, Batch, Objective, Task

CLUTTER_PROBABILITY = 0.5


@OBJECTIVES.register("views")
class Views(Objective):
    """The task's loss over a batch and an augmented view of it.

    The augmented images are divided equally among the enabled styles. The clean half of the batch lets the network
    use color where color determines the label.

    Args:
        jitter: Enable color jitter.
        convolution: Enable random convolutions.
        edges: Enable edge maps.
        tone: Enable random tone curves.
        fourier: Enable Fourier amplitude mixing.
        clutter: Overlay half of the augmented images on clutter.
        perturb_clean: Let style layers change the clean half too.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        *,
        jitter: bool = True,
        convolution: bool = True,
        edges: bool = True,
        tone: bool = True,
        fourier: bool = True,
        clutter: bool = True,
        perturb_clean: bool = True,
    ) -> None:
        super().__init__(model, task)
        switches = {"edges": edges, "tone": tone, "fourier": fourier, "convolution": convolution, "jitter": jitter}
        self.styles = [style for style, is_enabled in switches.items() if is_enabled]
        self.clutter = clutter
        self.perturb_clean = perturb_clean

    def augment_images(self, images: Tensor) -> Tensor:
        """Return one augmented view of each image."""
        views = apply_styles(images, self.styles)
        if not self.clutter:
            return views
        return apply_with_probability(CLUTTER_PROBABILITY, photometric.overlay_clutter(views), views)

    def expand(self, batch: Batch) -> Batch:
        batch_size = len(batch.images)
        device = batch.images.device
        # Styles are assigned by index, and the sampler may have sorted the batch by class or domain.
        order = torch.rand(batch_size, device=device).argsort()
        return batch._replace(
            images=torch.cat([batch.images, self.augment_images(batch.images[order])]),
            targets=torch.cat([batch.targets, batch.targets[order]]),
            domains=None if batch.domains is None else torch.cat([batch.domains, batch.domains[order]]),
            perturbable=None if self.perturb_clean else torch.arange(2 * batch_size, device=device) >= batch_size,
        )
