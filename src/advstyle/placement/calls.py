"""The result of tracing one forward pass: a tree of module calls, with their input and output tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn
from torch.nn.modules.conv import _ConvNd as Convolution

#: The module types that count as weight layers.
WEIGHT_LAYER_TYPES = (Convolution, nn.Linear)


def is_batch_norm(module: nn.Module) -> bool:
    """Return whether `module` is a batch norm. Match by class name, as frozen variants have no common base class."""
    return any("BatchNorm" in base.__name__ for base in type(module).__mro__)


@dataclass(frozen=True)
class TensorSnapshot:
    """A tensor's identity and metadata. Two snapshots of one tensor are equal unless it was modified in between."""

    tensor_id: int
    version: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()


@dataclass(eq=False, repr=False)
class Call:
    """One call of a module.

    Attributes:
        name: The module's name in `Trace.model`.
        module: The module.
        parent: The enclosing call, or None for the root.
        index: The position in `Trace.calls`.
        input: The first input tensor.
        output: The first output, if it is a floating-point tensor.
        children: The calls that this call makes directly.
        receives_gradient: Whether the model's result depends differentiably on the output.
        feeds_addition: Whether the output is an operand of an addition, as in a residual connection.
        follows_upsampling: Whether the output depends on upsampled features, as in a decoder.
        output_count: The number of tensors in the output, if it is a list or tuple.
    """

    name: str
    module: nn.Module
    parent: "Call | None"
    index: int
    input: TensorSnapshot | None
    output: TensorSnapshot | None = None
    children: list["Call"] = field(default_factory=list)
    receives_gradient: bool = False
    feeds_addition: bool = False
    follows_upsampling: bool = False
    output_count: int = 1

    def iter_subtree(self) -> Iterator["Call"]:
        """Yield this call and its descendants, in execution order."""
        yield self
        for child in self.children:
            yield from child.iter_subtree()

    def iter_ancestors(self) -> Iterator["Call"]:
        """Yield the enclosing calls, innermost first."""
        if self.parent is not None:
            yield self.parent
            yield from self.parent.iter_ancestors()

    def is_within(self, other: "Call") -> bool:
        """Return whether this call is `other` or one of its descendants."""
        return self is other or other in self.iter_ancestors()

    def contains_type(self, module_types: Any) -> bool:
        """Return whether any module in this subtree is an instance of `module_types`."""
        return any(isinstance(call.module, module_types) for call in self.iter_subtree())

    @property
    def end_index(self) -> int:
        """The index of the last call in this subtree."""
        return self.children[-1].end_index if self.children else self.index

    @cached_property
    def weight_layer_count(self) -> int:
        """The number of calls of convolutions and linear layers in this subtree."""
        return int(isinstance(self.module, WEIGHT_LAYER_TYPES)) + sum(
            child.weight_layer_count for child in self.children
        )


@dataclass
class Trace:
    """One forward pass.

    Attributes:
        calls: All calls, ordered by start time. The first is the root.
        model: The model that the names of the calls refer to.
    """

    calls: list[Call]
    model: nn.Module

    @cached_property
    def first_weight_call(self) -> Call | None:
        """The first call of a weight layer, preferably one that receives a gradient."""
        weight_calls = [call for call in self.calls if isinstance(call.module, WEIGHT_LAYER_TYPES) and call.output]
        if not weight_calls:
            return None
        return next((call for call in weight_calls if call.receives_gradient), weight_calls[0])

    def get_calls(self, module: nn.Module) -> list[Call]:
        """Return the calls of `module`."""
        return self._calls_by_module.get(module, [])

    def find_consumers(self, call: Call) -> list[Call]:
        """Return the later calls whose input is the output of `call`."""
        return [later_call for later_call in self.calls[call.index + 1 :] if later_call.input == call.output]

    def is_reused(self, module: nn.Module) -> bool:
        """Return whether `module` runs more than once per pass. A Siamese network makes one pass per view."""
        pass_count = len(self.get_calls(self.first_weight_call.module)) if self.first_weight_call else 1
        return len(self.get_calls(module)) > pass_count

    @cached_property
    def _calls_by_module(self) -> dict[nn.Module, list[Call]]:
        calls_by_module: dict[nn.Module, list[Call]] = {}
        for call in self.calls:
            calls_by_module.setdefault(call.module, []).append(call)
        return calls_by_module
