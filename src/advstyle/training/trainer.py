"""`Trainer`, which fine-tunes a network, and the step loop with its history and checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import cast

import torch

from advstyle import console
from advstyle.data_pipeline import PreparedDataset
from advstyle.devices import DeviceContext, enable_cudnn_benchmark
from advstyle.errors import InputError, TrainingError
from advstyle.inference.predictor import Predictor, create_predictor
from advstyle.layers import AdvStyle
from advstyle.models.preprocessing import Preprocessing
from advstyle.objectives import Objective
from advstyle.placement import attached_layers, detach
from advstyle.runs.formats import History
from advstyle.runs.weights import load_tensors, save_tensors
from advstyle.tasks.base import Task
from advstyle.training.loader import BatchLoader, BatchStream
from advstyle.training.step import EAGER_CALLS, ScheduledOptimizer, TrainStep

logger = logging.getLogger(__name__)

HISTORY_POINT_COUNT = 40
MAX_LOSS_CHECK_INTERVAL = 50  # steps; each check synchronizes with the device


@dataclass
class Progress:
    """The state of the step loop. A checkpoint stores it under these field names."""

    step: int = 0
    seconds: float = 0.0
    images_per_second: float = 0.0
    loss_sum: float = 0.0  # since the last point of `history`
    history: History = field(default_factory=lambda: History(step=[], loss=[], lr=[], sigma={}))


class Trainer:
    """Fine-tunes a network by gradient descent on an objective.

    Args:
        objective: The objective, which contains the model.
        dataset: The run's data.
        context: The device, precision and process group.
        total_steps: The length of the run.
        steps_per_epoch: The length of an epoch.

    Attributes:
        sites: The names of the modules that have a style layer during training.
        preprocessing: How the trained model's input is prepared.
    """

    def __init__(
        self,
        objective: Objective,
        dataset: PreparedDataset,
        context: DeviceContext,
        total_steps: int,
        steps_per_epoch: int,
    ) -> None:
        self.objective = objective
        self.dataset = dataset
        self.context = context
        self.total_steps = total_steps
        self.steps_per_epoch = steps_per_epoch
        self.model = objective.model
        self.task = cast(Task, objective.task)
        self.sites = list(attached_layers(self.model))
        self.preprocessing = replace(
            Preprocessing.from_model(self.model, self.task.settings.image_size),
            intensity=dataset.store.intensity,
            scale=self.task.resize.scale,
        )

    def describe_model(self) -> str:
        """Return the name of the part that is trained, for the log."""
        return self.task.settings.backbone

    def fit(self, loader: BatchLoader, checkpoint_path: Path) -> Progress:
        """Train the model, and remove its style layers.

        Args:
            loader: The source of training batches.
            checkpoint_path: Where checkpoints are saved. If it exists, training resumes from it.

        Returns:
            The timings and history.

        Raises:
            TrainingError: If the loss or a weight is not finite.
        """
        progress = self.optimize_model(loader, checkpoint_path)
        self.context.broadcast(self.model.buffers())
        detach(self.model)
        return progress

    def optimize_model(self, loader: BatchLoader, checkpoint_path: Path) -> Progress:
        """Run every step. The optimizer state and the CUDA graph are freed on return."""
        return StepLoop(self.create_step(), checkpoint_path).run(loader)

    def create_step(self) -> TrainStep:
        """Move the objective to the device, and create its optimizer."""
        return TrainStep(self.objective, self.context, self.total_steps, self.steps_per_epoch)

    def create_predictor(self) -> Predictor:
        """Return a predictor that scores the trained model."""
        return create_predictor(self.model, self.task, self.preprocessing, self.context)

    def get_cache_locator(self) -> Callable[[str], Path] | None:
        """Return a function that names cache files for the backbone's outputs, or None if training changes them."""
        return None


class StepLoop:
    """Calls `train_step` up to its last step, records the history, and saves checkpoints.

    Args:
        train_step: The step function.
        checkpoint_path: Where checkpoints are saved. If it exists, it is loaded.
    """

    def __init__(self, train_step: TrainStep, checkpoint_path: Path) -> None:
        self.train_step = train_step
        self._checkpoint_path = checkpoint_path
        layers = attached_layers(train_step.objective.model)
        self._adversarial_layers = {site: layer for site, layer in layers.items() if isinstance(layer, AdvStyle)}
        self._components: dict[str, Objective | ScheduledOptimizer] = {
            "objective": train_step.objective,
            "optimizer": train_step.optimizer,
        }
        self.progress = self._load_checkpoint() if checkpoint_path.exists() else Progress()

    def run(self, loader: BatchLoader) -> Progress:
        """Run the remaining steps, free the gradients, and return the final progress."""
        first_step = self.progress.step
        with (
            enable_cudnn_benchmark(),
            closing(loader.iter_batches(first_step)) as batches,
            console.track_progress("Training", self.train_step.total_steps, first_step) as advance,
        ):
            self._run_steps(batches, advance)
        self.train_step.objective.zero_grad()
        return self.progress

    def _run_steps(self, batches: BatchStream, advance: Callable[..., None]) -> None:
        progress = self.progress
        context = self.train_step.context
        settings = self.train_step.settings
        total_steps = self.train_step.total_steps
        history_interval = math.ceil(total_steps / HISTORY_POINT_COUNT)
        # The throughput excludes the first steps, which include autotuning and graph capture.
        untimed_steps = EAGER_CALLS + 1 if total_steps - progress.step > 2 * EAGER_CALLS else 0
        timing_start_step = progress.step + untimed_steps
        timing_start_time = time.perf_counter()
        checkpoint_time = timing_start_time
        start_time = timing_start_time - progress.seconds
        pending_loss = torch.zeros((), dtype=torch.float32, device=context.device)

        while progress.step < total_steps:
            pending_loss += self.train_step(progress.step, next(batches))
            progress.step += 1
            advance()
            if progress.step == timing_start_step:
                context.synchronize()
                timing_start_time = time.perf_counter()

            is_last_step = progress.step == total_steps
            should_record = is_last_step or progress.step % history_interval == 0
            should_save = context.rank == 0 and time.perf_counter() - checkpoint_time >= settings.checkpoint_seconds
            if not (should_record or should_save or progress.step % MAX_LOSS_CHECK_INTERVAL == 0):
                continue

            progress.loss_sum += pending_loss.item()
            pending_loss.zero_()
            now = time.perf_counter()
            progress.seconds = now - start_time
            if progress.step > timing_start_step:
                image_count = (progress.step - timing_start_step) * settings.batch_size
                progress.images_per_second = image_count / (now - timing_start_time)
            self._require_finite(check_weights=should_save or is_last_step)
            if should_record:
                mean_loss = self._record_history()
                advance(0, f"loss {mean_loss:.3f}")
            if should_save:
                self._save_checkpoint()
                checkpoint_time = time.perf_counter()

    def _record_history(self) -> float:
        """Append a point to the history, and return the mean loss since the previous point."""
        progress = self.progress
        history = progress.history
        previous_step = history["step"][-1] if history["step"] else 0
        mean_loss = progress.loss_sum / (progress.step - previous_step)
        progress.loss_sum = 0.0
        history["step"].append(progress.step)
        history["loss"].append(_round_significant(mean_loss))
        history["lr"].append(_round_significant(self.train_step.lr))
        for site, layer in self._adversarial_layers.items():
            scale_rms = layer.compute_scale_rms()
            history["sigma"].setdefault(site, []).append(None if scale_rms is None else _round_significant(scale_rms))
        return mean_loss

    def _require_finite(self, check_weights: bool) -> None:
        is_loss_finite = math.isfinite(self.progress.loss_sum)
        if is_loss_finite and not check_weights:
            return
        state = self.train_step.objective.model.state_dict()
        nonfinite_keys = [key for key, tensor in state.items() if not tensor.isfinite().all()]
        if nonfinite_keys or not is_loss_finite:
            raise TrainingError(self._describe_divergence(nonfinite_keys[0] if nonfinite_keys else "the loss"))

    def _describe_divergence(self, tensor_name: str) -> str:
        causes = [f"`lr={self.train_step.settings.lr:g}` is too high for this model (reduce it)"]
        if any(layer.strength is None for layer in self._adversarial_layers.values()):
            causes.append("Σ is unbounded (set `method_options={'strength': 1}`)")
        if self.train_step.context.dtype == torch.float16:
            causes.append("float16 overflowed (set `precision='float32'`)")
        message = (
            f"Training diverged by step {self.progress.step}: {tensor_name} is not finite. "
            f"The likely cause is that {', or '.join(causes)}."
        )
        if self._checkpoint_path.exists():
            message += f" The last finite checkpoint is {self._checkpoint_path}. New settings need a new `out`."
        return message

    def _save_checkpoint(self) -> None:
        tensors = {
            f"{name}.{key}": tensor
            for name, component in self._components.items()
            for key, tensor in component.state_dict().items()
        }
        save_tensors(self._checkpoint_path, tensors, progress=asdict(self.progress))

    def _load_checkpoint(self) -> Progress:
        try:
            tensors, metadata = load_tensors(self._checkpoint_path)
        except InputError as error:
            raise InputError(f"{error} Or delete it, and the same command trains from the start.") from None
        for name, component in self._components.items():
            prefix = f"{name}."
            state = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
            component.load_state_dict(state)
        progress = Progress(**metadata["progress"])
        logger.info(f"Resuming from step {progress.step}.")
        return progress


def _round_significant(value: float) -> float:
    return float(f"{value:.4g}")
