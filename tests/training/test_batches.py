from types import SimpleNamespace

import numpy as np
import pytest
import torch

from advstyle.data.samplers import get_sampler
from advstyle.training.step import compute_lr_factor

CATALOG = SimpleNamespace(
    label=np.repeat([0, 3], [180, 20]), domain=np.arange(200) % 3, camera=np.arange(200) % 2, domain_names="abc"
)


def sample_batches(name, count=200, batch=8):
    return get_sampler(name)(CATALOG, np.arange(count), batch, np.random.default_rng(0))


def test_shuffle_sampler_repeats_no_image_and_drops_last_batch():
    batches = sample_batches("shuffle", batch=64)
    assert batches.shape == (3, 64)
    assert len(np.unique(batches)) == 192


def test_shuffle_sampler_fills_batch_evenly_from_small_set():
    assert sorted(np.bincount(sample_batches("shuffle", count=3).ravel())) == [2, 3, 3]


def test_classes_sampler_balances_classes():
    assert (CATALOG.label[sample_batches("classes")] == 3).mean() == 0.5


@pytest.mark.parametrize(("name", "groups"), [("domains", CATALOG.domain), ("cameras", np.arange(200) % 6)])
def test_group_samplers_take_half_batches_from_different_groups(name, groups):
    halves = groups[sample_batches(name)].reshape(-1, 2, 4)
    assert (halves == halves[..., :1]).all()
    assert (halves[:, 0] != halves[:, 1]).all()


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ("cosine-epoch", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)),
        ("drop", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 24)),
        ("thirds", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 10)),
    ],
)
def test_lr_factor_matches_pytorch_epoch_schedulers(schedule, reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = reference(optimizer)
    for epoch in range(30):
        actual = [compute_lr_factor(schedule, epoch * 7 + step, 210, 7) for step in range(7)]
        assert actual == pytest.approx(scheduler.get_last_lr() * 7)
        optimizer.step()
        scheduler.step()
