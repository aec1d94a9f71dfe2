import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression

import advstyle
from advstyle.adaptation.activations import ActivationExtractor
from advstyle.inference.predictor import Predictor
from advstyle.models.linear_head import compute_balanced_weights, fit_head
from advstyle.training import linear_probe
from advstyle.training.step import TrainStep

pytestmark = pytest.mark.slow

PROBE = {"objective": "probe", "backbone": "test_vit", "image_size": 32, "steps": 6, "precision": "float32"}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=32, init_values=None)
    save_file(model.state_dict(), weights := tmp_path_factory.mktemp("weights") / "test_vit.safetensors")
    return {**PROBE, "weights": weights}


def test_fit_head_matches_scikit_learn_on_scaled_features():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 200, p=[0.7, 0.2, 0.1])
    features = (5 * (rng.normal(size=(200, 6)) + np.eye(6)[labels]) + 40).astype(np.float32)
    weights = compute_balanced_weights(labels)
    head = fit_head(features, labels, weights, np.zeros((3, 7), np.float32), l2=0.3)
    centered = features - weights @ features
    scaled = centered / np.sqrt((weights @ centered**2).mean())
    expected = LogisticRegression(alpha=2 * 0.3 / 3, tol=1e-8).fit(scaled, labels, sample_weight=weights)
    actual = torch.tensor(features @ head[:, :-1].T + head[:, -1]).softmax(1)
    assert actual.numpy() == pytest.approx(expected.predict_proba(scaled), abs=0.003)


def test_fit_head_keeps_initial_head_with_large_l2():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(50, 4))
    labels = rng.integers(0, 2, 50)
    start = np.array([[1.0] * 5, [-1.0] * 5])
    assert fit_head(features, labels, compute_balanced_weights(labels), start, 1e6)[:, :-1] == pytest.approx(
        start[:, :-1], abs=1e-3
    )


@pytest.mark.parametrize(
    "overrides", [{}, {"method_options": "reversal=5"}, {"method": "mixstyle"}, {"precision": "bfloat16"}]
)
def test_probe_changes_only_head_and_matches_evaluate(shapes, settings, tmp_path, overrides):
    result = advstyle.train(shapes, "day", out=tmp_path, **settings | overrides)
    before = load_file(settings["weights"])
    after = load_file(tmp_path / "model.safetensors")
    assert {key for key in before | after if not torch.equal(before[key], after[key])} == {"head.weight", "head.bias"}
    evaluation = advstyle.evaluate(tmp_path, shapes, precision=result["settings"]["precision"])
    assert {name: evaluation["accuracy"][name] for name in result["accuracy"]} == result["accuracy"]
    assert evaluation["accuracy"]["day"] > 60


@pytest.mark.parametrize("reversal", [0, 5])
def test_probe_runs_backward_only_with_reversal(shapes, settings, tmp_path, monkeypatch, reversal):
    calls = []
    backward = torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: (calls.append(1), backward(loss)))
    advstyle.train(shapes, "day", out=tmp_path, method_options={"reversal": reversal}, **settings)
    assert len(calls) == (PROBE["steps"] if reversal else 0)


def test_resumed_probe_matches_uninterrupted_head(shapes, settings, tmp_path, monkeypatch):
    advstyle.train(shapes, "day", out=tmp_path / "uninterrupted", **settings)
    original_step = TrainStep.__call__

    def interrupt_at_step_three(self, step, loaded):
        if step == 3:
            raise KeyboardInterrupt
        return original_step(self, step, loaded)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainStep, "__call__", interrupt_at_step_three)
        advstyle.train(shapes, "day", out=tmp_path / "resumed", checkpoint_seconds=0, **settings)
    advstyle.train(shapes, "day", out=tmp_path / "resumed", **settings)
    uninterrupted, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("uninterrupted", "resumed"))
    assert torch.equal(uninterrupted["head.weight"], resumed["head.weight"])


def test_feature_cache_is_reused_only_for_equal_weights(shapes, settings, tmp_path, monkeypatch):
    first = advstyle.train(shapes, "day", out=tmp_path / "first", **settings)
    titles = []
    original_predict = Predictor.predict_indices
    monkeypatch.setattr(
        Predictor, "predict_indices", lambda *arguments: (titles.append(arguments[-1]), original_predict(*arguments))[1]
    )
    assert advstyle.train(shapes, "day", out=tmp_path / "again", **settings)["accuracy"] == first["accuracy"]
    assert "Reading features" not in titles
    advstyle.train(shapes, "day", out=tmp_path / "other", **settings | {"weights": "random"})
    assert "Reading features" in titles


def test_view_cache_is_reused_without_changing_head(shapes, settings, tmp_path, monkeypatch):
    def train_head_without_layers(name):
        advstyle.train(shapes, "day", out=tmp_path / name, method="none", **settings)
        return load_file(tmp_path / name / "model.safetensors")["head.weight"]

    monkeypatch.setenv("ADVSTYLE_CACHE", str(tmp_path / "empty"))
    uncached_head = train_head_without_layers("alone")
    monkeypatch.setenv("ADVSTYLE_CACHE", str(tmp_path / "shared"))
    advstyle.train(shapes, "day", out=tmp_path / "layers", **settings)
    counts = []
    compute = linear_probe.compute_pre_logits
    monkeypatch.setattr(
        linear_probe, "compute_pre_logits", lambda model, x: (counts.append(len(x)), compute(model, x))[1]
    )
    monkeypatch.setattr(ActivationExtractor, "_forward", None)
    assert torch.allclose(train_head_without_layers("after"), uncached_head, atol=0.02 * uncached_head.abs().max())
    assert counts == [4] * PROBE["steps"]
    first, second = (load_file(tmp_path / name / "statistics.safetensors") for name in ("alone", "after"))
    assert all(torch.equal(first[key], second[key]) for key in first if key.startswith(("style", "appearance")))
