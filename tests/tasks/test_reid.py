import json

import numpy as np
import pytest
import torch

import advstyle
from advstyle import InputError
from advstyle.metrics import retrieval_scores
from advstyle.models.backbones import Backbone
from advstyle.settings import resolve_settings
from advstyle.tasks.reid.models import OSNet, StripeEmbedder
from tests.tasks.synthetic import REID, make_person_image, save

pytestmark = pytest.mark.slow

CPU = {"device": "cpu", "precision": "float32"}


def predict_embeddings(run, directory):
    rows = list(advstyle.predict(run, directory, **CPU))
    names = [row.pop("path").name for row in rows]
    return np.float32([list(row.values()) for row in rows]), [n[:4] for n in names], [n[6] for n in names]


def test_training_improves_retrieval_of_held_out_identities(people, reid_run, tmp_path):
    before = advstyle.train(people, "north", out=tmp_path, **{**REID, "lr": 0})
    result = reid_run[1]
    assert result["metric"] == "mAP" and len(result["classes"]) == 40 and result["source_val"] is None
    assert result["source_test"] > before["source_test"] + 25
    assert result["accuracy"]["south"] > before["accuracy"]["south"] + 25


def test_osnet_learns(people, tmp_path):
    settings = {
        **REID,
        "backbone": "osnet_x1_0",
        "method": "none",
        "optimizer": "adamw",
        "lr": 0.001,
        "augment": "none",
    }
    before = advstyle.train(people / "north", out=tmp_path / "before", **{**settings, "lr": 0})
    after = advstyle.train(people / "north", out=tmp_path / "after", **{**settings, "steps": 150})
    assert after["history"]["loss"][-1] < after["history"]["loss"][0] - 1
    assert after["source_test"] > before["source_test"] + 5


@pytest.mark.parametrize(("method", "sites"), [("advstyle-direction", "1234"), ("mixstyle", "23")])
def test_osnet_gets_the_released_sites(method, sites):
    assert [site.name for site in advstyle.attach(OSNet(3), method)] == [f"conv{n}" for n in sites]


def test_evaluate_and_embeddings_match_stored_scores(people, reid_run):
    run, result = reid_run
    scores = advstyle.evaluate(run, people, **CPU)["scores"]
    assert scores == {"north": result["scores"]["source_test"], **result["scores"]["targets"]}
    query, gallery = (predict_embeddings(run, people / "south" / part) for part in ("query", "bounding_box_test"))
    expected = retrieval_scores(*(side[column] for column in range(3) for side in (query, gallery)))
    assert scores["south"]["value"] == pytest.approx(100 * expected.mean_ap) and scores["south"]["count"] == 12
    assert scores["south"]["cmc"] == pytest.approx({str(k): 100 * expected.cmc[k - 1] for k in (1, 5, 10)})


def test_predict_ranks_a_gallery_without_the_query_itself(people, reid_run):
    directory = people / "south/bounding_box_test"
    files = sorted(directory.iterdir())
    embeddings = torch.tensor(predict_embeddings(reid_run[0], directory)[0])
    rows = list(advstyle.predict(reid_run[0], files[0], gallery=directory, top=3, **CPU))
    best = torch.cosine_similarity(embeddings[:1], embeddings).topk(4)
    assert [(row["rank"], row["match"]) for row in rows] == [(n, files[best.indices[n]]) for n in (1, 2, 3)]
    assert [row["similarity"] for row in rows] == pytest.approx(best.values[1:].tolist(), abs=1e-4)
    for options, message in (({"top": 3}, "needs a `gallery`"), ({"gallery": directory, "top": 0}, "at least 1")):
        with pytest.raises(InputError, match=message):
            advstyle.predict(reid_run[0], directory, **options)


@pytest.mark.parametrize(("camera", "expected_warning"), [("", "no cameras"), ("gate", "one camera")])
def test_table_without_splits_holds_out_identities(tmp_path, camera, expected_warning):
    rng = np.random.default_rng(0)
    lines = ["path,identity,camera"]
    for number in range(18):
        lines.append(
            f"{save(tmp_path / f'{number}.png', make_person_image(number // 3, rng)).name},p{number // 3},{camera}"
        )
    (tmp_path / "list.csv").write_text("\n".join(lines))
    result = advstyle.train(tmp_path / "list.csv", out=tmp_path / "run", **REID)
    assert len(result["classes"]) == 4 and result["scores"]["source_val"]["count"] == 6
    assert any(expected_warning in warning for warning in result["warnings"])
    scored = advstyle.evaluate(tmp_path / "run", tmp_path / "list.csv", **CPU)
    assert scored["held_out"]["list"] == pytest.approx(result["source_val"])


def test_table_2_runs_and_shows_ranks_and_matches(people, tmp_path):
    report = advstyle.reproduce("table2", people, out=tmp_path, sources="south", seeds=1, **{**REID, "steps": 2})
    page = report.page.read_text(encoding="utf-8")
    assert not report.failures and len(report.results.runs) == 7
    assert all(text in page for text in ("Rank-10", "south → north", "First match at rank", "63.2 ± 0.1"))
    losses = {str(json.loads(path.read_text())["history"]["loss"]) for path in tmp_path.rglob("result.json")}
    assert len(losses) >= 5


STRIPES = {**REID, "backbone": "test_vit", "image_size": "80x32", "stripes": 2, "optimizer": "adamw", "lr": 0.001}


def test_stripes_learn_and_survive_saving_and_export(people, tmp_path):
    run = tmp_path / "run"
    result = advstyle.train(people, "north", out=run, **{**STRIPES, "steps": 100, "method": "none"})
    assert result["history"]["loss"][-1] < result["history"]["loss"][0] - 1
    assert advstyle.evaluate(run, people / "south", **CPU)["scores"]["south"] == result["scores"]["targets"]["south"]
    assert np.linalg.norm(predict_embeddings(run, people / "south/query")[0], axis=1) == pytest.approx(1, abs=1e-4)
    assert advstyle.export(run, out=tmp_path / "model.onnx").exists()  # kept only if it agrees with PyTorch


def test_stripe_depends_only_on_its_patch_rows():
    model = StripeEmbedder(Backbone("test_vit", (64, 32)), "random", 7, 2).eval()
    for block in model.backbone.blocks:
        torch.nn.init.zeros_(block.attn.proj.weight)  # so that no patch sees another
    images = torch.rand(1, 3, 64, 32).repeat(2, 1, 1, 1)
    images[1, :, 32:] = 0
    top, bottom = model(images).unflatten(1, (2, -1)).unbind(1)
    assert torch.allclose(*top) and not torch.allclose(*bottom, atol=0.01)
    assert model.train()(images).shape == (2, 7, 2)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ("dinov2-small", 4, "adamw", (126, 56))),
        ({"backbone": "resnet18"}, ("resnet18", 0, "sgd", (192, 96))),
        ({"objective": "dropblock"}, ("resnet18", 0, "sgd", (192, 96))),
        ({"weights": "random"}, ("resnet18", 0, "sgd", (192, 96))),
    ],
)
def test_only_pretrained_dino_gets_stripes_by_default(overrides, expected):
    settings = resolve_settings(task="reid", **overrides)
    assert (settings.backbone, settings.stripes, settings.optimizer, settings.image_size) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"target_limit": 10}, "depends on the whole gallery"),
        ({"stripes": 2}, "needs a plain vision transformer"),
        ({"stripes": 2, "backbone": "osnet"}, "needs a plain vision transformer"),
    ],
)
def test_train_rejects_unsupported_settings(people, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        advstyle.train(people, "north", out=tmp_path, **{**REID, **overrides})
    assert not (tmp_path / "run.json").exists()


def test_classification_rejects_stripes(shapes, tmp_path):
    with pytest.raises(InputError, match="`stripes=2` does not apply to `task='classification'`"):
        advstyle.train(shapes, "day", out=tmp_path, **{**STRIPES, "task": "classification"})
