"""The warning that a model is trained but its style layers are not."""

import copy
import warnings

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks

from advstyle.placement import attach, attached_layers, detach
from tests.placement.networks import build_plain_network


def build_sgd(parameters):
    return torch.optim.SGD(parameters, 0.01)


def train_and_collect_warnings(forward, *optimizers, steps=10, accumulation_steps=1):
    """Train for `steps` optimizer steps, and return the warning messages."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(steps):
            for _ in range(accumulation_steps):
                forward(torch.randn(2, 3, 8, 8)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("build", [build_sgd, lambda parameters: torch.optim.AdamW(parameters, fused=True)])
def test_warns_if_optimizer_was_built_before_attach(build):
    model = build_plain_network()
    optimizer = build(model.parameters())
    attach(model)
    [message] = train_and_collect_warnings(model, optimizer)
    assert "not in the optimizer" in message


def test_warns_if_backbone_was_frozen_after_attach():
    model = build_plain_network()
    attach(model)
    model[:-1].requires_grad_(False)
    [message] = train_and_collect_warnings(model, build_sgd(model[-1].parameters()))
    assert "requires_grad" in message


@pytest.mark.parametrize("method", ["advstyle", "dsu"])
def test_warns_if_backbone_is_in_eval_mode(method):
    model = build_plain_network()
    attach(model, method)
    model[:-1].eval()
    [message] = train_and_collect_warnings(model, build_sgd(model.parameters()))
    assert "eval mode" in message


def test_warns_if_backbone_runs_under_no_grad():
    model = build_plain_network()
    attach(model)
    [message] = train_and_collect_warnings(
        lambda x: model[-1](torch.no_grad()(model[:-1])(x)), build_sgd(model.parameters())
    )
    assert "no gradient" in message


def test_warns_for_deep_copy():
    model = build_plain_network()
    attach(model)
    model_copy = copy.deepcopy(model)
    [message] = train_and_collect_warnings(model_copy, build_sgd(model_copy[0].parameters()))
    assert "not in the optimizer" in message


@pytest.mark.parametrize("options", [{}, {"p": 0.01}, {"method": "dsu"}])
@pytest.mark.parametrize("accumulation_steps", [1, 8])
def test_no_warning_in_correct_training_loop(options, accumulation_steps):
    model = build_plain_network()
    attach(model, **options)
    assert train_and_collect_warnings(model, build_sgd(model.parameters()), accumulation_steps=accumulation_steps) == []


def test_no_warning_if_backbone_was_frozen_before_attach():
    model = build_plain_network()
    model[:-1].requires_grad_(False)
    attach(model)
    assert train_and_collect_warnings(model, build_sgd(p for p in model.parameters() if p.requires_grad)) == []


def test_no_warning_if_sigma_has_separate_optimizer():
    model = build_plain_network()
    weight_optimizer = build_sgd(model.parameters())
    attach(model)
    assert (
        train_and_collect_warnings(
            model, weight_optimizer, build_sgd(layer.sigma for layer in attached_layers(model).values())
        )
        == []
    )


def test_no_warning_for_ema_teacher():
    model = build_plain_network()
    attach(model)
    teacher = copy.deepcopy(model).requires_grad_(False)

    def forward(x):
        with torch.no_grad():
            for teacher_parameter, student_parameter in zip(teacher.parameters(), model.parameters(), strict=True):
                teacher_parameter.lerp_(student_parameter, 0.1)
            target = teacher(x)
        return model(x) - target

    assert train_and_collect_warnings(forward, build_sgd(model.parameters())) == []
    detach(teacher)


def test_optimizer_hook_is_removed_after_check(monkeypatch):
    monkeypatch.setattr("advstyle.placement.watch._active_watches", set())
    monkeypatch.setattr("advstyle.placement.watch._hook_handles", [])
    before = dict(_global_optimizer_post_hooks)
    model = build_plain_network()
    attach(model)
    train_and_collect_warnings(model, build_sgd(model.parameters()), steps=2)
    assert dict(_global_optimizer_post_hooks) == before
