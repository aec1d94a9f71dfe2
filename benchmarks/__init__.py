"""Speed and memory benchmarks, each reported relative to a baseline from the same run.

`python -m benchmarks --help` lists the options. Each part is a module whose `run_benchmark` takes the command's
options as keyword arguments, and returns the dictionary that is saved as the part's JSON file.
"""
