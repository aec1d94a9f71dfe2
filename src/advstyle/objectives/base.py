"""`Objective`, the base class of all objectives, and the `Batch` that its methods receive."""

from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from advstyle.models.backbones import Normalize
from advstyle.models.preprocessing import Preprocessing
from advstyle.registry import Registry
from advstyle.settings import Settings

OBJECTIVES: Registry[type["Objective"]] = Registry("objective", "advstyle.objectives", importable=True)


class Task(Protocol):
    """The members of a task that an objective uses."""

    settings: Settings

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...


class Batch(NamedTuple):
    """The inputs of one training step. Scalars are tensors, so that a CUDA graph reads their current values.

    Attributes:
        images: Augmented images of shape `(B, 3, H, W)`, in the range 0 to 1.
        targets: The labels or masks of `images`.
        step: The number of completed steps.
        progress: The completed fraction of the run.
        lr: The learning rate of the backbone.
        domains: The domain index of each image, which `mix="crossdomain"` uses to pair images.
        perturbable: A boolean mask of the images that style layers may change. None selects all.
    """

    images: Tensor
    targets: Tensor
    step: Tensor
    progress: Tensor
    lr: Tensor
    domains: Tensor | None = None
    perturbable: Tensor | None = None


@OBJECTIVES.register("plain")
class Objective(nn.Module):
    """The task's loss, unchanged. `forward` returns the loss of a step, and the trainer calls `backward`.

    The model and all other training state are submodules or buffers, so DDP and checkpoints include them. The
    methods may be captured in a CUDA graph: they must not branch on a tensor's value or keep state in Python.
    A subclass declares its `objective_options` as keyword-only arguments of `__init__`.

    Args:
        model: The network, with its style layers attached.
        task: Provides the loss function and the run's settings.
    """

    needs_classifier: ClassVar[bool] = False

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        self.task = task
        self.normalise = Normalize(Preprocessing.from_model(model, task.settings.image_size))

    def trained_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that the optimizer updates."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def outputs(self, images: Tensor) -> Tensor:
        """Normalize `images`, which are in the range 0 to 1, and return the model's outputs."""
        return self.model(self.normalise(images))

    def setup(self, steps: int) -> None:
        """Prepare for a run of `steps` steps. Called before the move to the device and before a checkpoint loads."""

    def expand(self, batch: Batch) -> Batch:
        """Return the batch that the other methods receive. An override may add images, targets and domains."""
        return batch

    def before_step(self, batch: Batch) -> None:
        """Called before `forward`, outside DDP."""

    def forward(self, batch: Batch) -> Tensor:
        """Return the scalar loss of `batch`."""
        return self.task.loss(self.outputs(batch.images), batch.targets)

    def after_step(self, batch: Batch) -> None:
        """Called after the optimizer step, with gradients disabled."""


def compute_kl_divergence(student: Tensor, teacher: Tensor, temperature: float = 1.0) -> Tensor:
    """Compute KL(teacher ‖ student) between class distributions.

    Args:
        student: Logits, with the classes in dimension 1.
        teacher: Logits of the same shape. They receive no gradient.
        temperature: The divisor of both logits.

    Returns:
        The mean over samples and pixels.
    """
    teacher_log_probs = torch.log_softmax(teacher.detach().float() / temperature, 1)
    student_log_probs = torch.log_softmax(student.float() / temperature, 1)
    return (teacher_log_probs.exp() * (teacher_log_probs - student_log_probs)).sum(1).mean()
