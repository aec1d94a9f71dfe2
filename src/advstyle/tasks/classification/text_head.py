"""A classifier's head from CLIP's embeddings of the class names (Radford et al., 2021)."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional as F

from advstyle.data import cache
from advstyle.errors import InputError, make_unknown_name_error
from advstyle.files import compute_sha256

PROMPTS: tuple[str, ...] = (
    "a photo of a {}.",
    "a close-up of the {}.",
    "a blurry picture of a {}.",
    "a drawing of a {}.",
    "a {} on a plain background.",
    "a dark photo of the {}.",
    "an artwork of a {}.",
    "this is a {}.",
)
LOGIT_SCALE = 10.0  # CLIP's scale of 100, divided by the typical norm of an image embedding
_TEXT_KEYS = ("token_embedding.", "positional_embedding", "transformer.", "ln_final.", "text_projection")


def get_class_prompts(classes: Sequence[str], descriptions: Mapping[str, Any]) -> list[str]:
    """Return the text that describes each class.

    Args:
        classes: The class names. `Alarm_Clock` and `017.AlarmClock` both become `alarm clock`.
        descriptions: Texts that replace the names of some classes.

    Raises:
        InputError: If a key of `descriptions` is not a class.
    """
    for name in descriptions:
        if name not in classes:
            raise make_unknown_name_error("class to describe", name, classes)

    def convert_to_words(name: str) -> str:
        name = re.sub(r"^n?\d+[\W_]+(?=[^\W\d_]{3})", "", name)
        return re.sub(r"[_\s]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()

    return [str(descriptions.get(name) or convert_to_words(name)) for name in classes]


def are_words(texts: Sequence[str]) -> bool:
    """Return whether most `texts` are distinct words, as opposed to codes such as `0`, `b7` and `class 3`."""
    words = {tuple(re.findall(r"[^\W\d_]{3,}|[^\x00-\x7f]", text)) for text in texts} - {()}
    return len(words) > len(texts) / 2


def build_text_head(weights: Path, texts: Sequence[str]) -> Tensor:
    """Return the `(classes, features)` weights of a zero-shot classifier. The result is cached.

    Args:
        weights: A CLIP checkpoint in open_clip's format.
        texts: The text of each class.

    Raises:
        InputError: If `weights` has no text encoder.
    """
    key = hashlib.sha256(ascii((compute_sha256(weights), PROMPTS, LOGIT_SCALE, list(texts))).encode()).hexdigest()
    entry = cache.get_entry_path(f"{key}.text")
    if cached := cache.load_entry(entry):
        return torch.tensor(np.frombuffer(cached, np.float32).reshape(len(texts), -1))
    try:
        with safe_open(weights, "pt") as file:
            state = {name: file.get_tensor(name).float() for name in file.keys() if name.startswith(_TEXT_KEYS)}  # noqa: SIM118
            projection = file.get_tensor("visual.proj").float()
    except SafetensorError:
        raise InputError(f"{weights} has no text encoder. Pass a complete CLIP file, or `text_head=False`.") from None
    embeddings = embed_texts(state, [prompt.format(text) for text in texts for prompt in PROMPTS])
    head = LOGIT_SCALE * F.normalize(embeddings.unflatten(0, (len(texts), -1)).mean(1)) @ projection.T
    cache.save_entry(entry, head.numpy().tobytes())
    return head


@torch.no_grad()
def embed_texts(state: dict[str, Tensor], texts: Sequence[str]) -> Tensor:
    """Return unit-length embeddings of `texts` from the text encoder's `state` dict.

    OpenAI's weights need QuickGELU. With open_clip's default GELU they load, but give wrong embeddings.
    """
    from open_clip.tokenizer import SimpleTokenizer
    from open_clip.transformer import QuickGELU, TextTransformer

    tokens = SimpleTokenizer()(list(texts))
    length = int(tokens.argmax(1).max()) + 1  # attention is causal, so padding after the end token has no effect
    with torch.random.fork_rng([]):
        encoder = TextTransformer(context_length=length, act_layer=QuickGELU)
    encoder.load_state_dict({**state, "positional_embedding": state["positional_embedding"][:length]})
    return F.normalize(torch.cat([encoder.eval()(batch) for batch in tokens[:, :length].split(256)]))
