"""Our CLIP against open_clip's, on OpenAI's weights. It skips unless they have been downloaded."""

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from advstyle.models.backbones import Normalize
from advstyle.models.preprocessing import Preprocessing
from advstyle.models.weights import PINNED
from advstyle.settings import resolve_settings
from advstyle.settings.base import CLIP
from advstyle.tasks.base import create_task
from advstyle.tasks.classification.text_head import LOGIT_SCALE, PROMPTS

FILE = huggingface_hub.try_to_load_from_cache(
    PINNED[CLIP].repository, PINNED[CLIP].name, revision=PINNED[CLIP].revision
)


@pytest.mark.slow
@pytest.mark.skipif(not isinstance(FILE, str), reason="CLIP's weights are not in Hugging Face's cache")
@torch.no_grad()
def test_text_head_matches_open_clip_logits():
    import open_clip

    reference, classes = open_clip.create_model("ViT-B-32-quickgelu").eval(), ["dog", "horse", "guitar"]
    reference.load_state_dict(load_file(FILE))
    images = F.interpolate(torch.rand(2, 3, 9, 9), 224, mode="bilinear")
    mean, std = (torch.tensor(v)[:, None, None] for v in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD))
    prompts = [open_clip.tokenize([prompt.format(name) for prompt in PROMPTS]) for name in classes]
    texts = F.normalize(torch.stack([reference.encode_text(tokens, normalize=True).mean(0) for tokens in prompts]))
    expected = LOGIT_SCALE * reference.encode_image((images - mean) / std) @ texts.T

    model = create_task(resolve_settings(backbone=CLIP, text_head=True), classes).build_model("pretrained").eval()
    logits = model(Normalize(Preprocessing.from_model(model, (224, 224)))(images))
    assert torch.allclose(logits, expected - expected.mean(1, keepdim=True), atol=1e-3)
