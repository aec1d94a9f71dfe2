"""One training step: augmentation, forward and backward passes, and the optimizer update at the scheduled rate."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from advstyle.devices import DeviceContext, get_memory_format
from advstyle.errors import InputError
from advstyle.layers import set_domains, set_mask
from advstyle.models.backbones import disable_fused_attention, get_attention_modules, to_unit_range
from advstyle.objectives import Batch, Objective
from advstyle.settings import Settings
from advstyle.tasks.base import Task
from advstyle.training.loader import LoadedBatch

EAGER_CALLS = 3  # before CUDA graph capture, which supports neither cuDNN autotuning nor creating optimizer state


def seed_generators(device: torch.device, *keys: int) -> None:
    """Seed PyTorch's generators from `keys`. Every step calls this, so a checkpoint needs no generator state."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class TrainStep:
    """Augments a batch and updates the model, without synchronizing with the device.

    Args:
        objective: The objective, which is moved to the device and set to training mode.
        context: The device, precision and process group.
        total_steps: The length of the run.
        steps_per_epoch: The length of an epoch.
    """

    def __init__(self, objective: Objective, context: DeviceContext, total_steps: int, steps_per_epoch: int) -> None:
        self._task = cast(Task, objective.task)
        settings = self._task.settings
        device = context.device
        self.objective = objective
        self.context = context
        self.settings = settings
        self.total_steps = total_steps
        self.lr = 0.0

        objective.setup(total_steps)
        objective.to(device, memory_format=get_memory_format(device))  # type: ignore[call-overload]
        objective.train()
        if settings.freeze_norm:
            _freeze_batch_norms(objective)
        head = self._task.get_head(objective.model).train()
        parameters = objective.trained_parameters()
        self.optimizer = ScheduledOptimizer(parameters, head, settings, total_steps, steps_per_epoch)
        self._scaler = torch.amp.GradScaler(device.type, enabled=context.dtype == torch.float16)
        self._step = torch.zeros((), device=device)

        self._needs_backward = any(parameter.requires_grad for parameter in objective.parameters())
        # The backward pass of fused attention is slow on a CPU in bfloat16.
        should_unfuse = self._needs_backward and device.type == "cpu" and context.dtype == torch.bfloat16
        self._unfused_modules = get_attention_modules(objective) if should_unfuse else []

        self._compute_loss: Callable[[Batch], Tensor] = objective
        if context.world_size > 1 and self._needs_backward:
            self._compute_loss = DistributedDataParallel(objective)
        if settings.compile:
            self._compute_loss = torch.compile(self._compute_loss, dynamic=False)
        uses_graph = settings.graphs and device.type == "cuda" and context.world_size == 1
        self._graph = CudaGraphStep() if uses_graph else None

    def __call__(self, step: int, batch: LoadedBatch) -> Tensor:
        """Run the step with the zero-based index `step`, and return its loss.

        Raises:
            InputError: If the batch is too small for batch normalization.
        """
        settings = self.settings
        seed_generators(self.context.device, settings.seed, self.context.rank, step + 1)
        self.lr = self.optimizer.update_learning_rates(step)
        self._step.fill_(step)
        try:
            return self._graph(self._train_batch, *batch) if self._graph else self._train_batch(*batch)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError(
                f"Batch norm receives only one value per channel with `batch_size={settings.batch_size}` and "
                f"`image_size={settings.image_size}`. Increase one of them."
            ) from None

    def _train_batch(self, pixels: Tensor, targets: Tensor, domains: Tensor) -> Tensor:
        images, targets = self._task.augment_batch(to_unit_range(pixels), targets)
        batch = Batch(images, targets, self._step, self._step / self.total_steps, self.optimizer.lr, domains)
        batch = self.objective.expand(batch)
        set_domains(self.objective, batch.domains)
        set_mask(self.objective, batch.perturbable)
        self.objective.zero_grad()
        with self.context.autocast(cache=False), disable_fused_attention(self._unfused_modules):
            self.objective.before_step(batch)
            loss = self._compute_loss(batch)
        if self._needs_backward:
            self._scaler.scale(loss).backward()
            self._scaler.step(self.optimizer.torch_optimizer)
            self._scaler.update()
        with torch.no_grad():
            self.objective.after_step(batch)
        return loss.detach()


def _freeze_batch_norms(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()


class CudaGraphStep:
    """Runs a step eagerly `EAGER_CALLS` times, then captures it in a CUDA graph and replays that.

    For a small network, launching the kernels takes longer than running them. The step function is an argument of
    each call: storing a bound method would create a reference cycle that keeps the optimizer and the graph in memory.
    """

    def __init__(self) -> None:
        self._call_count = 0
        self._graph = torch.cuda.CUDAGraph()
        self._stream = torch.cuda.Stream()

    def __call__(self, run_step: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        self._call_count += 1
        if self._call_count <= EAGER_CALLS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                output = run_step(*inputs)
            torch.cuda.synchronize()
            return output
        if self._call_count == EAGER_CALLS + 1:
            self._static_inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._static_output = run_step(*self._static_inputs)
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        return self._static_output


class ScheduledOptimizer:
    """An optimizer and its schedule. The learning rates are tensors, so that a CUDA graph reads their current values.

    Args:
        parameters: The parameters to update.
        head: The module whose parameters use `settings.head_lr_factor` and no warm-up.
        settings: The run's settings.
        total_steps: The length of the run.
        steps_per_epoch: The length of an epoch.
    """

    def __init__(
        self,
        parameters: list[nn.Parameter],
        head: nn.Module,
        settings: Settings,
        total_steps: int,
        steps_per_epoch: int,
    ) -> None:
        self._parameters = parameters
        self._settings = settings
        self._total_steps = total_steps
        self._steps_per_epoch = steps_per_epoch
        device = next(head.parameters()).device
        self.lr = torch.zeros((), device=device)
        self.head_lr = torch.zeros((), device=device)

        head_parameters = set(head.parameters())
        groups = [
            {"params": [parameter for parameter in parameters if parameter not in head_parameters], "lr": self.lr},
            {"params": [parameter for parameter in parameters if parameter in head_parameters], "lr": self.head_lr},
        ]
        self.torch_optimizer: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            self.torch_optimizer = torch.optim.AdamW(
                groups,
                betas=(settings.momentum, 0.999),
                weight_decay=settings.weight_decay,
                fused=True,
                capturable=device.type == "cuda",
            )
        else:
            self.torch_optimizer = torch.optim.SGD(
                groups,
                momentum=settings.momentum,
                weight_decay=settings.weight_decay,
                nesterov=settings.optimizer == "nesterov" and settings.momentum > 0,
                fused=True,
            )

    def update_learning_rates(self, step: int) -> float:
        """Set the learning rates of `step`, and return the backbone's."""
        settings = self._settings
        decayed_lr = settings.lr * compute_lr_factor(settings.schedule, step, self._total_steps, self._steps_per_epoch)
        warmup_steps = max(1, settings.warmup * self._total_steps)
        backbone_lr = decayed_lr * min(1, (step + 1) / warmup_steps)
        self.lr.fill_(backbone_lr)
        self.head_lr.fill_(decayed_lr * settings.head_lr_factor)
        return backbone_lr

    def state_dict(self) -> dict[str, Tensor]:
        """Return the optimizer's state, with keys of the form `PARAMETER_INDEX.NAME`."""
        return {
            f"{index}.{name}": value
            for index, parameter in enumerate(self._parameters)
            for name, value in self.torch_optimizer.state.get(parameter, {}).items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restore a result of `state_dict`."""
        for key, value in tensors.items():
            index, name = key.split(".")
            parameter = self._parameters[int(index)]
            # Fused optimizers require a moment to have the same strides as its parameter.
            restored = value.to(parameter.device) if name == "step" else torch.empty_like(parameter).copy_(value)
            self.torch_optimizer.state[parameter][name] = restored


def compute_lr_factor(schedule: str, step: int, total_steps: int, steps_per_epoch: int) -> float:
    """Return the learning rate of `schedule` at `step`, as a fraction of the peak rate."""
    if schedule == "cosine-epoch":
        step -= step % steps_per_epoch
    progress = step / total_steps
    if schedule in ("cosine", "cosine-epoch"):
        return (1 + math.cos(math.pi * progress)) / 2
    if schedule == "drop":
        return 1.0 if progress < 0.8 else 0.1
    if schedule == "thirds":
        return 0.1 ** (3 * step // total_steps)
    if schedule == "poly":  # as in DeepLab, which stops at step 20,000 of a schedule of 31,250
        return (1 - progress * 20000 / 31250) ** 0.9
    return 1.0
