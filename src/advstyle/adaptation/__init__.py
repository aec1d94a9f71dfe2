"""Distribution shift detection, and adaptation of a classifier to a target domain.

`activations` extracts per-image activations, and `statistics` summarizes those of the source domain. `drift` tests
new images against that summary. `fitting` adapts a model, using `head` for its last layer, and `adapted_run` stores
the result as a new run.
"""
