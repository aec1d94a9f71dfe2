"""Trace a model: find an input that it accepts, and record one forward pass without side effects."""

import itertools
import logging
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from advstyle.errors import InputError
from advstyle.placement.calls import Call, Convolution, TensorSnapshot, Trace

logger = logging.getLogger(__name__)

#: Input sizes to try, by the number of spatial dimensions. The first is cheap, yet large enough that the last feature
#: maps of a deep network exceed 1×1. Sizes that the model declares are tried directly after it.
_CANDIDATE_SIZES: dict[int, list[tuple[int, ...]]] = {
    1: [(1024,), (128,), (16000,)],
    2: [(side, side) for side in (128, 32, 28, 64, 224, 256, 320)],
    3: [(32, 32, 32), (16, 112, 112), (16, 224, 224)],
}
_EXAMPLE_HINT = (
    "Pass one input batch as `example`: a tensor such as torch.randn(2, 3, 224, 224), "
    "a tuple of arguments, or a dict of keyword arguments."
)


@dataclass(frozen=True)
class ModelTracer:
    """Records the forward pass of a model on one input.

    Attributes:
        model: The model whose module calls are recorded.
        entry_module: The module to call: `model`, or a network inside it.
        args: The positional arguments of the call.
        kwargs: The keyword arguments of the call.
        is_size_inferred: Whether the input size was inferred. A head that flattens the feature maps may then
            receive the wrong number of features, which the tracer corrects.
    """

    model: nn.Module
    entry_module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_size_inferred: bool = False

    def run(self) -> Trace:
        """Run the model in eval mode, and return its calls. Any exception from the model propagates."""
        recorder = _CallRecorder()
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            isolate_model(self.model),
            # The autograd graph is needed only for its data dependencies, so discard the saved tensors.
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
        ):
            self.model.requires_grad_(False)
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    self._prepare_module(module)
                    module.register_forward_pre_hook(partial(recorder.on_call_start, name), with_kwargs=True)
                    module.register_forward_hook(recorder.on_call_end, always_call=True)
            args, kwargs = tree_map_only(Tensor, self._prepare_input, (self.args, self.kwargs))
            result = self.entry_module(*args, **kwargs)
            return Trace(recorder.finalize_calls(result), self.model)

    def _prepare_module(self, module: nn.Module) -> None:
        if isinstance(module, Convolution):
            module.requires_grad_(True)  # starts the autograd graph even if the input is uint8 or detached
        if isinstance(module, nn.Linear) and self.is_size_inferred:
            module.register_forward_pre_hook(_resize_flattened_input)
        if vars(module).get("grad_checkpointing") is True:
            vars(module)["grad_checkpointing"] = False  # otherwise timm calls the blocks and bypasses their stages

    def _prepare_input(self, tensor: Tensor) -> Tensor:
        """Return a copy on the model's device. A floating-point copy has the model's dtype and an autograd history."""
        parameters = self.entry_module.parameters()
        weight = next((weight for weight in parameters if weight.is_floating_point() and weight.ndim > 1), tensor)
        if not tensor.is_floating_point():
            return tensor.to(weight.device, copy=True)
        leaf = tensor.detach().to(weight, copy=True).requires_grad_()
        return leaf.clone()  # the model may modify its input in place, which a leaf does not allow


def trace_model(model: nn.Module, example: Any, *, needs_full_model: bool) -> tuple[ModelTracer, Trace]:
    """Trace `model` on the first candidate input that it accepts.

    Args:
        model: The unwrapped model.
        example: The user's input batch, or None to infer the input shape.
        needs_full_model: If false, only the backbone of a torchvision detector is traced, because the detector
            enlarges every input to about 800 pixels.

    Returns:
        The tracer, which can repeat the pass, and its trace.

    Raises:
        InputError: The model accepts no candidate input.
    """
    entry_module = model
    if _is_torchvision_detector(model) and not needs_full_model:
        entry_module = model.get_submodule("backbone")
        example = None

    while True:
        if example is None:
            tracers = _iter_inferred_tracers(model, entry_module)
        else:
            tracers = _iter_example_tracers(model, entry_module, example)
        first_error = None
        for tracer in tracers:
            try:
                return tracer, tracer.run()
            except Exception as error:  # a model can reject an input with any exception type
                logger.debug("%s rejected a candidate input: %r", type(entry_module).__name__, error)
                first_error = first_error or error
                if _is_missing_forward_error(error):
                    break

        class_name = type(entry_module).__name__
        if first_error is None:
            raise InputError(f"{class_name} has no convolution from which to infer the input shape. {_EXAMPLE_HINT}")
        if not _is_missing_forward_error(first_error):
            problem = "Could not infer the input shape of" if example is None else "`example` does not fit"
            detail = f"{type(first_error).__name__}: {first_error}"
            raise InputError(f"{problem} {class_name} ({detail}). {_EXAMPLE_HINT}") from first_error
        entry_module = _find_inner_network(entry_module)


# Candidate inputs


def _is_torchvision_detector(model: nn.Module) -> bool:
    return hasattr(getattr(model, "transform", None), "min_size") and hasattr(model, "backbone")


def _is_missing_forward_error(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) and "forward" in str(error)


def _find_inner_network(container: nn.Module) -> nn.Module:
    """Return the only convolutional child of a module without `forward`, such as a LightningModule."""
    networks = {name: child for name, child in container.named_children() if _find_convolutions(child)}
    trainable_networks = {
        name: network
        for name, network in networks.items()
        if any(parameter.requires_grad for parameter in network.parameters())
    }
    candidates = trainable_networks or networks
    if len(candidates) != 1:
        choices = f": one of {', '.join(candidates)}" if candidates else ""
        raise InputError(
            f"{type(container).__name__} does not implement forward. Call attach on the network inside it{choices}."
        )
    return next(iter(candidates.values()))


def _iter_example_tracers(model: nn.Module, entry_module: nn.Module, example: Any) -> Iterator[ModelTracer]:
    """Yield a tracer for each interpretation of `example`, cheapest first."""
    if isinstance(example, Mapping):
        yield ModelTracer(model, entry_module, (), dict(example))
    if isinstance(example, tuple):
        yield ModelTracer(model, entry_module, example)
    if isinstance(example, Tensor) and example.ndim > 2 and len(example) > 4:
        yield ModelTracer(model, entry_module, (example[:2],))
    yield ModelTracer(model, entry_module, (example,))
    if isinstance(example, tuple | list) and example:  # a data loader's (images, labels)
        yield from _iter_example_tracers(model, entry_module, example[0])


def _iter_inferred_tracers(model: nn.Module, entry_module: nn.Module) -> Iterator[ModelTracer]:
    """Yield a tracer for each input shape that the convolutions of `entry_module` suggest."""
    convolutions = _find_convolutions(entry_module)
    if not convolutions:
        return
    # Registration order can differ from execution order, so also try the convolution with the fewest input channels.
    narrowest_convolution = min(convolutions, key=lambda convolution: convolution.in_channels)
    frame_count = getattr(getattr(entry_module, "config", None), "num_frames", None)
    shapes: list[tuple[int, ...]] = []
    for convolution in (convolutions[0], narrowest_convolution):
        channels = convolution.in_channels
        spatial_ndim = len(convolution.kernel_size)
        if frame_count:  # the video models of transformers take (B, T, C, H, W)
            shapes += [(frame_count, channels, *size) for size in _iter_declared_sizes(entry_module, 2)]
        default_size, *fallback_sizes = _CANDIDATE_SIZES[spatial_ndim]
        sizes = [default_size, *_iter_declared_sizes(entry_module, spatial_ndim), *fallback_sizes]
        shapes += [(channels, *size) for size in sizes]

    for shape in dict.fromkeys(shapes):
        batch = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
        yield ModelTracer(model, entry_module, (batch,), is_size_inferred=True)
    # A model that calls `squeeze()` drops the batch dimension if the batch size is 1.
    yield ModelTracer(model, entry_module, (torch.ones(2, *shapes[0]),), is_size_inferred=True)


def _iter_declared_sizes(network: nn.Module, spatial_ndim: int) -> Iterator[tuple[int, ...]]:
    """Yield the input sizes that timm, torchvision and transformers store on modules and configs."""
    for module in network.modules():
        timm_config = getattr(module, "pretrained_cfg", None)
        for size in (
            getattr(module, "img_size", None),
            getattr(getattr(module, "patch_embed", None), "img_size", None),
            getattr(module, "image_size", None),
            getattr(getattr(module, "config", None), "image_size", None),
            timm_config.get("input_size", ())[1:] if isinstance(timm_config, Mapping) else None,
        ):
            if isinstance(size, int):
                yield (size,) * spatial_ndim
            elif isinstance(size, tuple | list) and len(size) == spatial_ndim:
                yield tuple(size)


def _find_convolutions(network: nn.Module) -> list[Convolution]:
    return [module for module in network.modules() if isinstance(module, Convolution)]


def _resize_flattened_input(linear: nn.Linear, args: tuple[Tensor, ...]) -> Tensor | None:
    """Expand a `(B, features)` input to `linear.in_features`. Only its shape and autograd history matter."""
    if args and args[0].ndim == 2 and args[0].shape[1] != linear.in_features:
        return args[0][:, :1].expand(-1, linear.in_features)
    return None


# Recording


class _CallRecorder:
    """Forward hooks that build the tree of calls."""

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._call_stack: list[Call] = []
        self._output_nodes: dict[Call, Any] = {}
        self._output_views: dict[Call, Tensor] = {}
        self._tensor_ids = WeakTensorKeyDictionary()
        self._id_counter = itertools.count()

    def on_call_start(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        first_input = next((leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)), None)
        snapshot = None if first_input is None else self._create_snapshot(first_input)
        parent = self._call_stack[-1] if self._call_stack else None
        call = Call(name, module, parent, index=len(self._calls), input=snapshot)
        if parent:
            parent.children.append(call)
        self._calls.append(call)
        self._call_stack.append(call)

    def on_call_end(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._call_stack.pop()
        if type(output) in (tuple, list) and output:
            call.output_count = sum(isinstance(item, Tensor) for item in output)
            output = output[0]
        if not isinstance(output, Tensor) or not output.is_floating_point() or output.is_nested:
            return
        call.output = self._create_snapshot(output)
        # Reentrant checkpointing runs inside an autograd function, which disables forward-mode gradients. Its outputs
        # have no graph yet, but they receive a gradient when they are recomputed.
        call.receives_gradient = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if output.grad_fn is not None:
            self._output_nodes[call] = output.grad_fn
            if output._is_view():
                self._output_views[call] = output

    def finalize_calls(self, result: Any) -> list[Call]:
        """Annotate the calls from the autograd graph of `result`, and return them."""
        reachable_nodes, addition_operands = _walk_autograd_graph(result)
        upsampled_nodes = _find_upsampled_nodes(reachable_nodes)
        for call, node in self._output_nodes.items():
            view = self._output_views.get(call)
            if view is not None and self._create_snapshot(view) != call.output:
                node = view.grad_fn  # an in-place operation replaces the `grad_fn` of a view
            # If the result has no graph (class indices, for example), the loss may depend on any output.
            call.receives_gradient = node in reachable_nodes or not reachable_nodes
            call.feeds_addition = node in addition_operands
            call.follows_upsampling = node in upsampled_nodes
        return self._calls

    def _create_snapshot(self, tensor: Tensor) -> TensorSnapshot:
        tensor_id = self._tensor_ids.setdefault(tensor, next(self._id_counter))
        version = 0 if tensor.is_inference() else tensor._version
        if tensor.is_nested:
            return TensorSnapshot(tensor_id, version, shape=())
        strides = () if tensor.is_sparse else tensor.stride()
        return TensorSnapshot(tensor_id, version, tuple(tensor.shape), strides)


def _walk_autograd_graph(result: Any) -> tuple[set[Any], set[Any]]:
    """Return the autograd nodes that `result` depends on, and the subset that are operands of an addition."""
    pending_nodes = [leaf.grad_fn for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    reachable_nodes = set()
    addition_operands = set()
    while pending_nodes:
        node = pending_nodes.pop()
        if node is None or node in reachable_nodes:
            continue
        reachable_nodes.add(node)
        input_nodes = [input_node for input_node, _ in node.next_functions]
        pending_nodes += input_nodes
        if node.name().startswith("AddBackward"):
            addition_operands.update(input_nodes)
    return reachable_nodes, addition_operands


def _find_upsampled_nodes(nodes: set[Any]) -> set[Any]:
    """Return the nodes that depend on upsampled convolutional features. Resizing the input image does not count."""
    convolved_nodes: set[Any] = set()
    upsampled_nodes: set[Any] = set()
    for node in sorted(nodes, key=lambda node: node._sequence_nr()):
        input_nodes = {input_node for input_node, _ in node.next_functions}
        is_transposed_convolution = getattr(node, "_saved_transposed", False)
        is_upsampling = is_transposed_convolution or node.name().startswith(("Upsample", "PixelShuffle"))
        if input_nodes & upsampled_nodes or (is_upsampling and input_nodes & convolved_nodes):
            upsampled_nodes.add(node)
        if input_nodes & convolved_nodes or node.name().startswith("Convolution"):
            convolved_nodes.add(node)
    return upsampled_nodes


# Restoring state


@contextmanager
def isolate_model(model: nn.Module) -> Iterator[None]:
    """Run `model` in eval mode, eagerly and without warnings, and restore its state on exit.

    The restored state is: module attributes, hooks, buffers, `requires_grad` flags, and the random number generators
    of Python, NumPy and PyTorch.
    """
    with ExitStack() as stack:
        _save_rng_states(stack, model)
        for module in model.modules():
            attributes = vars(module)
            stack.callback(_restore_container, attributes, dict(attributes))
            # These hold the hooks, buffers and children, and the caches that some models fill in eval mode.
            for value in attributes.values():
                if isinstance(value, dict | list):
                    stack.callback(_restore_container, value, value.copy())
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        for buffer in model.buffers():
            if not buffer.is_inference():
                stack.callback(_restore_buffer, buffer, buffer._version, buffer.detach().clone())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        model.eval()
        yield


def _save_rng_states(stack: ExitStack, model: nn.Module) -> None:
    stack.callback(random.setstate, random.getstate())
    if numpy_random := sys.modules.get("numpy.random"):
        stack.callback(numpy_random.set_state, numpy_random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    for device in {parameter.device for parameter in model.parameters()}:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)


def _restore_container(container: Any, saved_contents: Any) -> None:
    """Restore a list or dict in place, but only if it changed: some subclasses are read-only."""
    if isinstance(container, list):
        if list(map(id, container)) != list(map(id, saved_contents)):
            container[:] = saved_contents
        return
    current_items = [(key, id(value)) for key, value in container.items()]
    saved_items = [(key, id(value)) for key, value in saved_contents.items()]
    if current_items != saved_items:
        container.clear()
        container.update(saved_contents)


def _restore_buffer(buffer: Tensor, saved_version: int, saved_values: Tensor) -> None:
    if buffer._version != saved_version:
        buffer.detach().copy_(saved_values)
