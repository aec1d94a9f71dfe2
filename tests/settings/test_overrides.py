import pickle

import pytest

from advstyle import InputError
from advstyle.settings.resolve import resolve_settings, resolve_with_overrides

CLIP_CHOICES = {"backbone": "clip-vit-b32", "text_head": True}


def test_explicit_value_equal_to_default_survives_backbone_selection():
    settings = pickle.loads(pickle.dumps(resolve_settings(steps=100).model_copy(update={"seed": 3})))
    selected = resolve_with_overrides(settings, **CLIP_CHOICES)
    assert (selected.steps, selected.seed) == (100, 3)
    assert resolve_with_overrides(resolve_settings(), **CLIP_CHOICES).steps == 50
    assert "overrides" not in selected.to_record()


@pytest.mark.parametrize("class_name", ["defect", "scratch, deep", "size>=5", "x=1,y=2", "=", "-1", ",a"])
def test_recall_accepts_any_class_name(class_name):
    for recall in (f"{class_name}=0.95", [f"{class_name}=0.95"], {class_name: 0.95}):
        assert resolve_settings(recall=recall).recall == {class_name: 0.95}


def test_recall_without_value_is_rejected():
    with pytest.raises(InputError, match="CLASS=FRACTION"):
        resolve_settings(recall="defect")
