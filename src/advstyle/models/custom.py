"""Trains a user's classifier, built by the function passed as `model`. A run stores its digest, not its code."""

import copy
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from advstyle.errors import InputError
from advstyle.placement import detach
from advstyle.placement.calls import WEIGHT_LAYER_TYPES
from advstyle.placement.subclass import Methods, extend_module
from advstyle.placement.tracing import isolate_model
from advstyle.runs.weights import get_tensor_bytes

ModelFactory = Callable[[int], nn.Module]
"""A function from the class count to a network that maps normalized `(B, 3, H, W)` images to logits."""

PREFIX = "own-"
_TIMM_OBJECTIVES = ("jigen", "probe")  # they need timm's `forward_head`
_factory: ContextVar[ModelFactory | None] = ContextVar("factory", default=None)


@contextmanager
def use_factory(factory: ModelFactory | None) -> Iterator[None]:
    """Within this block, `factory` builds any backbone whose name starts with `PREFIX`."""
    if isinstance(factory, nn.Module) or not (factory is None or callable(factory)):
        raise InputError(
            "`model` takes a function from the number of classes to a network, as `lambda classes: MyNet(classes)`, "
            f"not a {type(factory).__name__}. A timm model's name goes in `backbone`."
        )
    token = _factory.set(factory or _factory.get())
    try:
        yield
    finally:
        _factory.reset(token)


@contextmanager
def register_factory(factory: ModelFactory | None, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Enter `use_factory`, and yield `settings` with a `backbone` that identifies the modules and initial weights."""
    with use_factory(factory):
        if factory is None:
            yield settings
            return
        if conflicts := [name for name in ("backbone", "weights") if settings.get(name) is not None]:
            raise InputError(f"`model` defines the architecture and the weights. Omit `{conflicts[0]}`.")
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            network = _build_network(factory, 2)
        if settings.get("objective") in _TIMM_OBJECTIVES and not hasattr(network, "forward_head"):
            raise InputError(f"`objective={settings['objective']!r}` requires `model` to return a timm model.")
        digest = hashlib.sha256()
        for key, tensor in network.state_dict().items():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                digest.update(key.encode())
                digest.update(get_tensor_bytes(tensor.contiguous()))
        yield {**settings, "backbone": PREFIX + _compute_modules_digest(network) + digest.hexdigest()[:8]}


def create_custom_model(name: str, classes: int, size: tuple[int, int]) -> nn.Module:
    """Build the current factory's network, and add the part of timm's interface that training needs."""
    if (factory := _factory.get()) is None:
        raise InputError(
            f"{name} is a network of your own, whose code no run stores or imports. "
            "Call this from Python, and pass the function that builds it as `model`."
        )
    if not classes:
        raise InputError("`model` is for classification only. For another task, use advstyle.attach in your own loop.")
    network = _build_network(factory, classes)
    stored_digest = name.removeprefix(PREFIX)
    # The stored digest is of a two-class network, whose modules can differ.
    matches = stored_digest.startswith(_compute_modules_digest(network))
    if not matches and not stored_digest.startswith(_compute_modules_digest(_build_network(factory, 2))):
        raise InputError(f"`model` builds other modules than {name} was trained with. Pass the same function.")
    extend_module(network, _make_classifier_methods)
    vars(network)["_advstyle_head"] = _find_head(network, classes, size)
    return network


def _compute_modules_digest(network: nn.Module) -> str:
    """Hash the module types, since networks with equal state dict keys can differ, for example in activations."""
    return hashlib.sha256(repr([type(module).__name__ for module in network.modules()]).encode()).hexdigest()[:4]


def _build_network(factory: ModelFactory, classes: int) -> nn.Module:
    network = factory(classes)
    if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):
        raise InputError(f"`model` must return a torch.nn.Module, unscripted, but returned {type(network).__name__}.")
    # Copy it: a factory that reuses a pretrained module would otherwise carry one run's training into the next.
    return detach(copy.deepcopy(network)).to("cpu", torch.float32)


def _find_head(network: nn.Module, classes: int, size: tuple[int, int]) -> str:
    """Return the name of the last linear layer or convolution that a forward pass calls."""
    images = torch.zeros(2, 3, *size)
    called_names = [""]
    try:
        with torch.no_grad():
            network.eval()(images)  # initializes lazy modules, outside the isolation
            with isolate_model(network):
                for name, module in network.named_modules():
                    if isinstance(module, WEIGHT_LAYER_TYPES):
                        module.register_forward_hook(lambda *_, name=name: called_names.append(name))
                logits = network(images)
    except Exception as error:  # a user's network can raise any type
        raise InputError(
            f"`model` cannot take a batch of shape {tuple(images.shape)}: {error}. Change `image_size`, or the network."
        ) from error
    if not isinstance(logits, Tensor) or logits.shape != (2, classes):
        actual = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(f"`model({classes})` must give logits of shape (2, {classes}) for two images, not {actual}.")
    return called_names[-1]


def _make_classifier_methods(base: Any) -> Methods:
    def forward(self: nn.Module, images: Tensor) -> Tensor:
        output = base.forward(self, images.contiguous())
        is_structured = isinstance(output, (tuple, dict))  # as transformers and Inception return their logits
        return getattr(output, "logits", output) if is_structured else output

    def _apply(self: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        """Keep weights contiguous: the common `x.view(len(x), -1)` fails on channels-last feature maps."""

        def convert_contiguous(tensor: Tensor) -> Tensor:
            converted = convert(tensor)
            return converted.clone(memory_format=torch.contiguous_format) if converted.ndim == 4 else converted

        return base._apply(self, convert_contiguous, *args, **kwargs)

    def get_classifier(self: Any) -> nn.Module:
        return self.get_submodule(self._advstyle_head)

    return {"forward": forward, "_apply": _apply, "get_classifier": get_classifier}
