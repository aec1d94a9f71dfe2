"""The entry point of the subprocesses in test_interruptions.py."""

import os
import signal

import torch

from advstyle.cli import main


def run_command(arguments, environment, log):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    torch.set_num_threads(1)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(arguments)
