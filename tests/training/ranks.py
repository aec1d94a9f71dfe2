"""Run under torchrun: trains every objective with and without an interruption, and saves each rank's observations."""

import atexit
import contextlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import advstyle
from advstyle.inference.predictor import Predictor
from advstyle.placement import attached_layers
from advstyle.tasks.classification import Classification
from advstyle.training.builder import list_objective_names
from advstyle.training.step import TrainStep
from tests.tiny import TINY

SETTINGS = {**TINY, "method": "advstyle-pure", "method_options": "p=1", "batch_size": 8, "checkpoint_seconds": 0}
INTERRUPT_STEP = 2


class SimulatedInterruptError(Exception):
    pass


def main(data, output_directory):
    observations = {}
    written_paths = []
    observation = {}
    original_step = TrainStep.__call__
    original_compute_records = Classification.compute_records
    original_init = Predictor.__init__

    def record_step(train_step, step, loaded):
        if step == observation["break_at"]:
            raise SimulatedInterruptError
        loss = original_step(train_step, step, loaded)
        layers = attached_layers(train_step.objective.model).values()
        observation["sigma"].append(
            [value for layer in layers for p in layer.parameters() for value in p.flatten().tolist()]
        )
        observation["batches"].append(loaded.pixels.flatten(1).sum(1).tolist())
        first_layer = next(iter(layers))
        fixed_input = torch.rand(
            4, next(first_layer.parameters()).shape[-1], 4, 4, generator=torch.Generator().manual_seed(0)
        )
        with torch.no_grad():
            observation["noise"].append(first_layer(fixed_input).sum().item())
        return loss

    def record_scored_indices(task, outputs, catalog, indices):
        observation["scored"] += indices.tolist()
        return original_compute_records(task, outputs, catalog, indices)

    def init_with_small_batches(predictor, *arguments, **options):
        original_init(predictor, *arguments, **options)
        predictor.batch_size = 7  # several for each rank, and an uneven last one

    def record_writes(event, arguments):
        if event == "open" and str(arguments[0]).startswith(str(output_directory)) and "w" in (arguments[1] or ""):
            written_paths.append(str(arguments[0]))

    def run_training(name, objective, break_at=None):
        observation.update(break_at=break_at, sigma=[], noise=[], batches=[], scored=[])
        with contextlib.suppress(SimulatedInterruptError):
            advstyle.train(data, "day", out=output_directory / name, objective=objective, **SETTINGS)
        dist.barrier()
        return dict(observation)

    def write_observations():
        threads = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
        text = json.dumps({"objectives": observations, "written": written_paths, "threads_at_exit": threads})
        (output_directory / f"rank{os.environ['RANK']}.json").write_text(text)

    TrainStep.__call__ = record_step
    Classification.compute_records = record_scored_indices
    Predictor.__init__ = init_with_small_batches
    sys.addaudithook(record_writes)
    atexit.register(write_observations)  # before the first run, so that it is called after the run's own
    for objective in list_objective_names():
        observations[objective] = run_training(objective, objective)
        run_training(f"{objective}-resumed", objective, INTERRUPT_STEP)
        observations[objective]["steps_after_break"] = len(run_training(f"{objective}-resumed", objective)["sigma"])
    run_training("interrupted", "plain", INTERRUPT_STEP)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
