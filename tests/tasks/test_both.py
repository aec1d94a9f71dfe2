"""Behavior that re-identification and segmentation share."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import advstyle
from advstyle.inference.loading import load_run
from advstyle.layers.methods import METHODS
from advstyle.objectives import Batch
from advstyle.settings import resolve_settings
from advstyle.tasks.base import create_task
from advstyle.training.builder import build_objective, validate_settings
from tests.tasks.synthetic import REID, SEGMENTATION
from tests.tasks.two_ranks import RUNS
from tests.training.test_distributed import are_weights_equal, run_torchrun

SETTINGS = {"reid": REID, "segmentation": SEGMENTATION}
for_both_tasks = pytest.mark.parametrize("task", SETTINGS)
CHOICES = [
    *({"method": method} for method in METHODS.list_names()),
    *({"objective": objective} for objective in ("views", "minimax", "dropblock")),
]


@pytest.mark.slow
@for_both_tasks
@pytest.mark.parametrize("choice", CHOICES, ids=lambda choice: next(iter(choice.values())))
def test_every_parameter_gets_a_finite_gradient(task, choice):
    settings = resolve_settings(**SETTINGS[task], **choice)
    objective = build_objective(create_task(settings, "abc"), "random")
    size = settings.image_size
    targets = torch.arange(6) % 3 if task == "reid" else torch.randint(3, (6, *size), dtype=torch.uint8)
    batch = Batch(*objective.task.augment_batch(torch.rand(6, 3, *size), targets), *torch.tensor([200, 0.5, 0.01]))
    batch = objective.expand(batch)
    objective.before_step(batch)
    objective(batch).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in objective.trained_parameters())


@for_both_tasks
@pytest.mark.parametrize("recipe", ["paper", "quick", "default"])
def test_recipe_settings_are_independent_of_method(task, recipe):
    plain, styled = (resolve_settings(task=task, recipe=recipe, method=method) for method in ("none", "advstyle"))
    validate_settings(styled)
    assert {k for k, v in styled.to_record().items() if v != plain.to_record()[k]} <= {
        "method",
        "method_options",
        "sites",
    }
    assert recipe != "paper" or styled.method_options["strength"] is None


@pytest.mark.slow
@for_both_tasks
def test_export_matches_model_output(task, request, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = request.getfixturevalue(f"{task}_run")[0]
    trained = load_run(run, "cpu", "float32")
    images = torch.randn(5, 3, *trained.preprocessing.size)
    session = onnxruntime.InferenceSession(advstyle.export(run, out=tmp_path / "model.onnx"))
    [output] = session.run(["embedding" if task == "reid" else "logits"], {"images": images.numpy()})
    plain = trained.task.build_model("random").eval()
    plain.load_state_dict(load_file(advstyle.export(run, out=tmp_path / "model.safetensors")))
    np.testing.assert_allclose(output, plain(images).detach(), atol=1e-3 * np.abs(output).max())


@for_both_tasks
def test_drift_is_supported_and_adapt_is_rejected(task, request, tmp_path):
    run = request.getfixturevalue(f"{task}_run")[0]
    for number, pixels in enumerate(np.random.default_rng(0).integers(32, size=(8, 40, 40, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    assert advstyle.drift(run, tmp_path)["shifted"]
    with pytest.raises(advstyle.InputError, match="cannot be adapted"):
        advstyle.adapt(run, tmp_path, out=tmp_path / "new")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_distributed_resume_reproduces_weights_and_scores(people, scenes, tmp_path):
    process = run_torchrun("tests.tasks.two_ranks", people, scenes, tmp_path)
    assert process.stderr.count("Resuming from step") == 2
    for data, task in zip((people, scenes), RUNS, strict=True):
        assert are_weights_equal(tmp_path / task, tmp_path / f"{task}-resumed")
        [(domain, value)] = json.loads((tmp_path / task / "result.json").read_text())["accuracy"].items()
        single_process = advstyle.evaluate(tmp_path / task, data, domain=domain, device="cpu", precision="float32")
        assert single_process["pooled"] == pytest.approx(value, abs=0.1)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings",
    [
        {
            **REID,
            "backbone": "osnet",
            "method": "advstyle-direction",
            "augment": "reid-erase",
            "objective": "dropblock",
        },
        {**SEGMENTATION, "augment": "crop", "label_smoothing": 0.1},
    ],
    ids=SETTINGS,
)
def test_training_converges_with_cuda_graphs(settings, people, scenes, tmp_path):
    data = (people, "north") if settings["task"] == "reid" else (scenes, "day")
    result = advstyle.train(*data, out=tmp_path, **{**settings, "device": "cuda", "precision": "auto", "steps": 200})
    assert result["history"]["loss"][-1] < result["history"]["loss"][0]
