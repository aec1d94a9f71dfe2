"""Style layers that raise an exception, kill their process, or block."""

import os
import signal
import time
from pathlib import Path

import torch

from advstyle import DSU


class RaisingLayer(DSU):
    def prepare_batch(self, planes):
        if not os.environ.get("DISABLE_FAULT"):
            raise RuntimeError(f"cannot use {Path(__file__).absolute()}")


class ProcessReportingLayer(DSU):
    def prepare_batch(self, planes):
        raise RuntimeError(f"{os.getpid()} {torch.get_num_threads()}")


class KilledLayer(DSU):
    def prepare_batch(self, planes):
        os.kill(os.getpid(), signal.SIGKILL)


class BlockingLayer(DSU):
    def prepare_batch(self, planes):
        if pid_file := os.environ.get("WORKER_PID_FILE"):
            Path(pid_file).write_text(str(os.getpid()))
            time.sleep(600)
