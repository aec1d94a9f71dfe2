"""Run under torchrun: trains each task without interruption, and again with an interruption and a resume."""

import contextlib
import sys
from pathlib import Path

import torch.distributed as dist

import advstyle
from advstyle.training.step import TrainStep
from tests.tasks.synthetic import REID, SEGMENTATION
from tests.training.ranks import INTERRUPT_STEP, SimulatedInterruptError

RUNS = {"reid": ("south", {**REID, "backbone": "osnet", "batch_size": 8}), "segmentation": ("day", SEGMENTATION)}


def main(people, scenes, directory):
    step = TrainStep.__call__

    def interrupt_step(train_step, number, *batch):
        if number == INTERRUPT_STEP:
            raise SimulatedInterruptError
        return step(train_step, number, *batch)

    dist.init_process_group("gloo")
    for data, (task, (source, settings)) in zip((people, scenes), RUNS.items(), strict=True):
        for name, TrainStep.__call__ in ((task, step), (f"{task}-resumed", interrupt_step), (f"{task}-resumed", step)):
            with contextlib.suppress(SimulatedInterruptError):
                advstyle.train(data, source, out=Path(directory, name), checkpoint_seconds=0, **settings)
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
