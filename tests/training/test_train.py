import gc
import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import advstyle
from advstyle.inference.predictor import Predictor
from advstyle.layers import METHODS
from advstyle.training.builder import list_objective_names
from advstyle.training.trainer import StepLoop
from tests.tiny import DEVICES, TINY, write_shapes

pytestmark = pytest.mark.slow

CLASSIFIER_OBJECTIVES = ["plain", "views", "minimax", "jigen", "fact"]


def train_tiny(data, out, **settings):
    return advstyle.train(data, "day", out=out, **{**TINY, **settings})


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def test_result_matches_stored_file_and_is_consistent(shapes, tmp_path):
    result = train_tiny(shapes, tmp_path)
    assert result == json.loads((tmp_path / "result.json").read_text())
    assert list(result["accuracy"]) == ["dusk", "fog"]
    assert result["target_mean"] == pytest.approx(np.mean(list(result["accuracy"].values())))
    confusion = np.concatenate([score["confusion"] for score in result["scores"]["targets"].values()])
    assert confusion[:, 2].sum() == 72
    assert result["target_pooled"] == pytest.approx(confusion[confusion[:, 0] == confusion[:, 1], 2].sum() / 0.72)
    assert result["images_per_second"] > 0
    assert list(result["history"]["sigma"]) == result["sites"] != []
    assert not any("sigma" in key for key in load_weights(tmp_path))
    assert str(shapes) not in json.dumps(result)


@pytest.mark.parametrize("device", DEVICES)
def test_optimizer_is_freed_before_scoring_without_gc(shapes, tmp_path, monkeypatch, device):
    original_run = StepLoop.run
    original_init = Predictor.__init__
    step_references = []
    alive = []

    def record_step_reference(loop, batches):
        step_references.append(weakref.ref(loop.train_step))
        return original_run(loop, batches)

    def record_step_liveness(predictor, *arguments):
        alive.append(step_references[0]() is not None)
        original_init(predictor, *arguments)

    monkeypatch.setattr(StepLoop, "run", record_step_reference)
    monkeypatch.setattr(Predictor, "__init__", record_step_liveness)
    gc.disable()
    try:
        train_tiny(shapes, tmp_path, device=device)
    finally:
        gc.enable()
    assert alive and not any(alive)


def test_seed_determines_weights_and_preserves_global_rng(shapes, tmp_path):
    state = torch.get_rng_state()
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train_tiny(shapes, tmp_path / name, seed=seed)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(load_weights(tmp_path / "a"), load_weights(tmp_path / "b"), rtol=0, atol=0)
    assert not torch.equal(load_weights(tmp_path / "a")["fc.weight"], load_weights(tmp_path / "c")["fc.weight"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("objective", CLASSIFIER_OBJECTIVES)
def test_objective_reduces_loss(shapes, tmp_path, objective, device):
    result = train_tiny(shapes, tmp_path, objective=objective, steps=60, device=device, optimizer="adamw", lr=0.01)
    assert np.mean(result["history"]["loss"][-8:]) < 0.8 * np.mean(result["history"]["loss"][:4])
    assert result["source_val"] == 100


@pytest.mark.parametrize("device", DEVICES)
def test_finetuned_transformer_has_equal_bfloat16_and_float32_labels(shapes, tmp_path, device):
    settings = {"recipe": "default", "backbone": "test_vit", "steps": 150, "lr": 0.001}
    settings |= {"zero_head": True, "objective_options": "perturb_clean=false"}  # as DINOv2 is trained
    result = train_tiny(shapes, tmp_path, device=device, precision="bfloat16", **settings)
    assert result["source_val"] == 100
    exact = advstyle.evaluate(tmp_path, shapes, device=device, precision="float32")
    assert all(exact["scores"][name]["confusion"] == s["confusion"] for name, s in result["scores"]["targets"].items())


@pytest.mark.parametrize("objective", CLASSIFIER_OBJECTIVES)
@pytest.mark.parametrize("method", ["none", *METHODS.list_names()])
def test_objective_supports_every_method(shapes, tmp_path, objective, method):
    result = train_tiny(shapes, tmp_path, objective=objective, method=method, steps=2, batch_size=4)
    assert np.isfinite(result["history"]["loss"]).all()
    assert bool(result["sites"]) == (method != "none")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("objective", list_objective_names())
def test_resumed_run_matches_uninterrupted_run(shapes, tmp_path, monkeypatch, objective, optimizer):
    settings = {"objective": objective, "optimizer": optimizer, "lr": 0.01, "steps": 7}
    uninterrupted = train_tiny(shapes, tmp_path / "uninterrupted", **settings)
    save = StepLoop._save_checkpoint

    def save_and_interrupt(loop):
        save(loop)
        if loop.progress.step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(StepLoop, "_save_checkpoint", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(shapes, tmp_path / "resumed", checkpoint_seconds=0, **settings)
    resumed = train_tiny(shapes, tmp_path / "resumed", **settings)
    torch.testing.assert_close(
        load_weights(tmp_path / "resumed"), load_weights(tmp_path / "uninterrupted"), rtol=0, atol=0
    )
    assert resumed["history"]["loss"] == uninterrupted["history"]["loss"]


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_cuda_graph_matches_eager_loss(shapes, tmp_path, precision):
    settings = {"device": "cuda", "method": "none", "steps": 12, "lr": 0.003, "precision": precision}
    eager, replayed = (
        train_tiny(shapes, tmp_path / str(graphs), graphs=graphs, **settings) for graphs in (False, True)
    )
    assert replayed["history"]["loss"] == pytest.approx(eager["history"]["loss"], rel=0.03)


def test_zero_head_without_learning_rate_is_rejected(shapes, tmp_path):
    with pytest.raises(advstyle.InputError, match="the head stays zero"):
        train_tiny(shapes, tmp_path, zero_head=True, head_lr_factor=0)


def test_train_accepts_multiple_sources_smaller_than_batch(tmp_path):
    data = write_shapes(tmp_path / "data", each=2)
    result = advstyle.train(data, "day+fog", out=tmp_path / "run", **{**TINY, "sampler": "domains"})
    assert (result["data"]["split"]["counts"]["train"], list(result["accuracy"])) == (6, ["dusk"])


def test_batch_norm_error_names_batch_size(shapes, tmp_path):
    with pytest.raises(advstyle.InputError, match="`batch_size=1`"):
        train_tiny(shapes, tmp_path, batch_size=1, method="none")


def test_source_with_one_class_is_rejected(tmp_path):
    data = write_shapes(tmp_path / "data", each=2)
    for label in ("bar", "disc"):
        shutil.rmtree(data / "day" / label)
    with pytest.raises(advstyle.InputError, match="'post'; training needs two"):
        train_tiny(data, tmp_path / "run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "advstlye"}, "Did you mean 'advstyle'"),
        ({"backbone": "resnet_18"}, "Did you mean 'resnet18'"),
        ({"objective": "fact", "objective_options": "wieght=1"}, "Did you mean 'weight'"),
        ({"backbone": "convnext_atto", "image_size": 16}, "cannot take 16x16 images"),
        ({"device": "gpu"}, "Unknown device"),
        ({"weights": "missing.safetensors"}, "no weights file"),
    ],
)
def test_invalid_setting_is_reported_and_directory_stays_usable(shapes, tmp_path, settings, message):
    with pytest.raises(advstyle.InputError, match=message):
        train_tiny(shapes, tmp_path, **settings)
    assert train_tiny(shapes, tmp_path, steps=1)["steps"] == 1
