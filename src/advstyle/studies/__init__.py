"""Sweeps: many training runs as one experiment.

`study` defines the rows, `plan` expands them into jobs, `cost` estimates their time and memory, and `runner`
executes a plan through one of the backends in `execution`.
"""
