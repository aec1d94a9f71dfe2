"""Locates, downloads, identifies and safely reads the weights that a run starts from."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from timm.models import load_state_dict
from torch import Tensor

from advstyle.errors import InputError
from advstyle.files import PinnedFile, compute_sha256, download_pinned_file
from advstyle.runs.weights import load_tensors, read_safetensors_metadata
from advstyle.settings.base import AUTO, CLIP, DINO

PINNED = {
    DINO: PinnedFile(
        "timm/vit_small_patch14_dinov2.lvd142m",
        "4610ca143709d58a633b6397a74412c2c3842454",
        "model.safetensors",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
        88,
    ),
    CLIP: PinnedFile(
        "timm/vit_base_patch32_clip_224.openai",
        "a6f597a30f7b82c51704746581f9a4e41421e878",
        "open_clip_model.safetensors",
        "e6d1bd7789aa45192b3bf90570a789b478bae1b74ebcce7eddd908e83a2b7c31",
        605,
    ),
}
"""The weights of the default recipe's backbones."""

_MAX_ZERO_WEIGHT_FRACTION = 0.25


@functools.cache
def download_backbone(backbone: str) -> Path:
    """Return the verified weights file of a backbone in `PINNED`. Raises `InputError` if the download fails."""
    advice = f"Or fetch it elsewhere, save it as DIRECTORY/{backbone}.safetensors, and set `weights=DIRECTORY`."
    if backbone == CLIP:
        advice += f" To train without it, set `backbone={DINO!r}`."
    return download_pinned_file(PINNED[backbone], f"the weights of {backbone}", advice)


def find_weights_file(backbone: str, weights: str) -> Path | None:
    """Return the local file that the `weights` setting names, or None for "pretrained" and "random".

    Raises:
        InputError: If the file does not exist.
    """
    if weights in ("pretrained", "random"):
        return None
    path = Path(weights).expanduser()
    if path.is_dir():
        path /= f"{backbone}.safetensors"
    if not path.is_file():
        raise InputError(
            f"There is no weights file {path}. Set `weights` to pretrained, random, a file or a directory."
        )
    return path


def compute_weights_digest(backbone: str, weights: str) -> str | None:
    """Return the SHA-256 digests of the local weights that a run starts from, joined by "+", or None."""
    if backbone == AUTO:
        directory = Path(weights).expanduser()
        backbones = [name for name in (DINO, CLIP) if (directory / f"{name}.safetensors").exists()] or [DINO]
        digests = [compute_weights_digest(name, weights) for name in backbones]
        return "+".join(filter(None, digests)) or None
    path = find_weights_file(backbone, weights)
    paths = [path] if path else []
    scheme, _, location = backbone.partition(":")
    if scheme == "local-dir" and weights == "pretrained":
        paths = sorted(file for file in Path(location).expanduser().glob("*") if file.is_file())
    return "+".join(map(compute_sha256, paths)) or None


@contextmanager
def forbid_unpickling() -> Iterator[None]:
    """Force `weights_only=True` on every `torch.load` in the block. Some timm releases pass False."""
    names = ("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    previous_values = {name: os.environ.pop(name) for name in names if name in os.environ}
    os.environ[names[0]] = "1"
    try:
        yield
    finally:
        os.environ.pop(names[0], None)
        os.environ.update(previous_values)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a state dict. For a model that this package saved, return that of its backbone.

    Raises:
        InputError: If the file is an inference graph, or the weights are not finite or largely zero.
    """
    if path.suffix.lower() in (".onnx", ".pt2"):
        raise InputError("it is an inference graph. Use its run's model.safetensors, or a safetensors export")
    if "format_version" in read_safetensors_metadata(path):
        state = load_tensors(path)[0]
        backbone_keys = [key for key in state if key.startswith("backbone.")]
        return {key.removeprefix("backbone."): state[key] for key in backbone_keys} or state
    with forbid_unpickling():
        state = load_state_dict(str(path), weights_only=True)
    matrices = [tensor for tensor in state.values() if tensor.ndim > 1 and tensor.is_floating_point()]
    if not all(matrix.isfinite().all() for matrix in matrices):
        raise InputError("some of its values are not finite")
    zero_count = sum(matrix.numel() for matrix in matrices if not matrix.any())
    if zero_count > _MAX_ZERO_WEIGHT_FRACTION * sum(matrix.numel() for matrix in matrices):
        raise InputError("many of its layers hold only zeros, as after a power failure or an incomplete copy")
    return state
