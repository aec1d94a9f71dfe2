import pytest
import yaml

from advstyle import InputError
from advstyle.runs.directory import get_stored_identity
from advstyle.settings import resolve_settings
from advstyle.settings.resolve import resolve_with_overrides
from advstyle.settings.values import parse_pairs
from advstyle.studies.study import load_study


@pytest.fixture
def config(tmp_path):
    def write_config(text):
        (tmp_path / "settings.yaml").write_text(text)
        return tmp_path / "settings.yaml"

    return write_config


def test_paper_recipe_matches_paper():
    paper = resolve_settings(recipe="paper")
    assert (paper.lr, paper.batch_size, paper.epochs, paper.image_size) == (0.001, 64, 50, (224, 224))
    assert (paper.objective, paper.method_options) == ("plain", {"reversal": 5, "strength": None})
    assert resolve_settings(recipe="paper", method="dsu").method_options == {}


def test_default_recipe_depends_on_backbone():
    def get_key_settings(**overrides):
        settings = resolve_settings(**overrides)
        return settings.backbone, settings.lr, settings.batch_size, settings.steps, settings.epochs

    assert get_key_settings(objective="views") == get_key_settings(warmup=0.1) == ("dinov2-small", 0.00002, 32, 200, 5)
    assert (
        get_key_settings(backbone="resnet18") == get_key_settings(weights="random") == ("resnet18", 0.0003, 64, 600, 5)
    )
    assert get_key_settings(backbone="resnet50", weights="random") == ("resnet50", 0.0001, 64, 600, 5)


def test_quick_recipe_shortens_paper_recipe():
    quick = resolve_settings(recipe="quick", objective="fact")
    assert (quick.steps, quick.epochs, quick.image_size, quick.optimizer) == (300, None, (96, 96), "nesterov")


def test_keywords_override_file_and_file_overrides_recipe(config):
    file = config("Recipe: Quick\nLR: 1e-2\nbatch-size: 8\nepochs: 3\nmethod_options: {p: 0.5}")
    settings = resolve_settings(file, batch_size="4", image_size="256x128", method_options="reversal=10", seed=None)
    assert (settings.lr, settings.batch_size, settings.epochs, settings.steps) == (0.01, 4, 3, None)
    assert settings.image_size == (256, 128)
    assert settings.method_options == {"p": 0.5, "reversal": 10, "strength": None}


@pytest.mark.parametrize(
    ("backbone", "size"), [("dinov2-small", (98, 56)), ("vit_tiny_patch16_224", (96, 64)), ("resnet18", (96, 50))]
)
def test_image_size_rounds_up_to_patches(backbone, size):
    assert resolve_settings(backbone=backbone, image_size="96x50").image_size == size


@pytest.mark.parametrize("recipe", ["default", "paper", "quick"])
def test_stored_settings_resolve_to_themselves(config, recipe):
    settings = resolve_settings(recipe=recipe, sites="conv1, layer*")
    assert resolve_settings(config(yaml.safe_dump(settings.to_record()))) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs: 3", "Did you mean 'epochs'"),
        ("recipe: quik", "Did you mean 'quick'"),
        ("optimizer: adam", "Did you mean 'adamw'"),
        ("lr: 0,01", "decimal point"),
        ("lr: .nan", "a finite number"),
        ("steps: 2.5", "valid integer"),
        ("batch_size: 0", "greater than or equal to 1"),
        ("lr: 1\nlr: 2", "line 2: 'lr' is given twice"),
        ("a: &x [1]\nb: *x", "aliases"),
        ("- lr", "name: value"),
        ("lr: [", "not valid YAML"),
        pytest.param("a: " + "[" * 500, "nested more than", id="deep"),
        pytest.param("#" * 70000, "over the limit", id="large"),
    ],
)
def test_invalid_file_names_cause(config, text, message):
    with pytest.raises(InputError, match=message):
        resolve_settings(config(text))


def test_epochs_and_steps_are_exclusive():
    with pytest.raises(InputError, match="either `epochs=1` or `steps=1`"):
        resolve_settings(epochs=1, steps=1)


@pytest.mark.parametrize(
    ("method", "reversal"), [("advstyle", 10), ("advstyle-pure", 10), ("advstyle.layers:DSU", None)]
)
def test_recipe_options_apply_only_to_advstyle_methods(method, reversal):
    assert resolve_settings(task="reid", recipe="paper", method=method).method_options.get("reversal") == reversal


def test_option_value_may_contain_commas():
    assert parse_pairs("partition=a,b, time=60,comment=x=1") == {"partition": "a,b", "time": 60, "comment": "x=1"}


def test_yaml_names_stay_strings(tmp_path):
    names = ["1.000", "0100", "no", "1e3", "12:30", "2024-01-02"]
    (study := tmp_path / "study.yaml").write_text(
        f"sources: [{', '.join(names)}]\nsettings: {{sites: [0.10, 1], seed: 010}}\nrows:\n"
        + "".join(f"  {name}: {{group: {name}}}\n" for name in names)
    )
    loaded = load_study(study)
    assert loaded.sources == [row.name for row in loaded.rows] == [row.group for row in loaded.rows] == names
    assert (loaded.settings["sites"], loaded.settings["seed"]) == (("0.10", "1"), 10)


@pytest.mark.parametrize(
    ("overrides", "backbone", "objective"),
    [
        ({}, "auto", "probe"),
        ({"steps": 10, "image_size": 112, "method": "dsu"}, "auto", "probe"),
        ({"backbone": "clip-vit-b32"}, "clip-vit-b32", "probe"),
        ({"lr": 0.0001}, "dinov2-small", "views"),
        ({"objective_options": "edges=false"}, "dinov2-small", "views"),
        ({"backbone": "dinov2-small", "weights": "random"}, "dinov2-small", "views"),
        ({"backbone": "resnet50"}, "resnet50", "views"),
    ],
)
def test_default_recipe_probes_only_pretrained_foundation_models(overrides, backbone, objective):
    assert (resolve_settings(**overrides).backbone, resolve_settings(**overrides).objective) == (backbone, objective)


def test_overrides_update_defaults_and_keep_user_settings():
    for overrides in ({}, {"steps": 7}, {"epochs": 2, "method": "none", "objective_options": "l2=9", "seed": 4}):
        choices = {"backbone": "clip-vit-b32", "text_head": True}
        assert resolve_with_overrides(resolve_settings(**overrides), **choices) == resolve_settings(
            **overrides, **choices
        )


def test_format_1_dinov2_settings_match_finetune_recipe():
    stored = resolve_settings(objective="views").to_record() | {"objective_options": {}}
    stored["method_options"]["clean_share"] = 0.5
    del stored["text_head"]
    assert get_stored_identity(stored) == resolve_settings(objective="views").get_identity()


@pytest.mark.parametrize(("recipe", "objective"), [("probe", "probe"), ("finetune", "views")])
@pytest.mark.parametrize("overrides", [{}, {"weight_decay": 0.0005}, {"backbone": "resnet18"}])
def test_named_recipe_selects_algorithm(recipe, objective, overrides):
    actual = resolve_settings(recipe=recipe, **overrides).to_record()
    assert actual == resolve_settings(objective=objective, **overrides).to_record() | {"recipe": recipe}


@pytest.mark.parametrize(("recipe", "objective"), [("probe", "views"), ("finetune", "probe")])
def test_named_recipe_rejects_other_algorithm(recipe, objective):
    with pytest.raises(InputError, match="conflicts with"):
        resolve_settings(recipe=recipe, objective=objective).validate_combination()


def test_settings_record_which_fields_user_set():
    assert resolve_settings(lr=0.001, seed=None, steps="5").model_fields_set >= {"lr", "steps"}
    assert not resolve_settings(lr=0.001, seed=None).model_fields_set & {"seed", "backbone", "batch_size"}


def test_other_task_setting_is_rejected_unless_default():
    assert resolve_settings(tiles=False) == resolve_settings()
    with pytest.raises(InputError, match=r"`dice=1\.0` does not apply to `task='classification'`"):
        resolve_settings(dice=1)


def test_record_has_same_keys_for_every_task():
    records = [resolve_settings(task=task).to_record() for task in ("classification", "reid", "segmentation")]
    assert records[0].keys() == records[1].keys() == records[2].keys() >= {"recall", "stripes", "decoder"}
