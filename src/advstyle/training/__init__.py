"""Training a model. `run.py` is the entry point: it selects a trainer, runs it, and saves the result."""
