"""FACT: Xu et al., "A Fourier-based Framework for Domain Generalization", CVPR 2021."""

import copy

import torch
from torch import Tensor, nn

from advstyle.augment.photometric import mix_amplitudes
from advstyle.augment.sampling import sample_uniform
from advstyle.layers.base import validate_range
from advstyle.objectives.base import OBJECTIVES, Batch, Objective, Task, compute_kl_divergence

TEMPERATURE = 10.0
TEACHER_MOMENTUM = 0.9995
RAMP_FRACTION = 0.1  # of the run, in which the consistency weight increases: 5 of the authors' 50 epochs


@OBJECTIVES.register("fact")
class Fact(Objective):
    """The task's loss on original and amplitude-mixed images, plus a consistency loss against a mean teacher.

    The student's output on either version is matched to the teacher's output on the other. Image `i` is mixed with
    image `B - 1 - i`, so a batch of 32 corresponds to the authors' 16 pairs.

    Args:
        weight: The final weight of the consistency loss.
    """

    needs_classifier = True

    def __init__(self, model: nn.Module, task: Task, *, weight: float = 2.0) -> None:
        super().__init__(model, task)
        self.weight = validate_range("weight", weight, 0)
        self.teacher = copy.deepcopy(model).requires_grad_(False)

    def forward(self, batch: Batch) -> Tensor:
        batch_size = len(batch.images)
        indices = torch.arange(batch_size, device=batch.images.device)
        partners = indices.flip(0)
        mix_weights = sample_uniform(batch.images)[indices.minimum(partners)]  # one weight per pair
        mixed = mix_amplitudes(batch.images, partners, mix_weights)
        mixed = (mixed * 255).floor_() / 255  # the authors' code casts to uint8

        inputs = self.normalise(torch.cat([batch.images, mixed]))
        student_logits = self.model(inputs)
        with torch.no_grad():
            swapped_teacher_logits = self.teacher(inputs).roll(batch_size, 0)

        ramp = torch.exp(-5 * (1 - (batch.progress / RAMP_FRACTION).clamp(max=1)) ** 2)
        consistency_loss = 2 * compute_kl_divergence(student_logits, swapped_teacher_logits, TEMPERATURE)
        return self.task.loss(student_logits, batch.targets.repeat(2)) + self.weight * ramp * consistency_loss

    def after_step(self, batch: Batch) -> None:
        """Update the teacher's parameters, an exponential moving average of the student's."""
        update_rate = (1 / (batch.step + 1)).clamp(min=1 - TEACHER_MOMENTUM)
        teacher_parameters: list[Tensor] = list(self.teacher.parameters())
        deltas = torch._foreach_sub(list(self.model.parameters()), teacher_parameters)
        torch._foreach_mul_(deltas, update_rate)
        torch._foreach_add_(teacher_parameters, deltas)
