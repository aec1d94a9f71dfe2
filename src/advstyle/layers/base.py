"""The base classes of the style layers, and the forward pass that they share.

A *plane* is one channel of one sample, flattened to N positions. Each class adds one step:

- `StyleLayer.forward` reshapes the input to `(B, C, N)` planes, samples whether to perturb, and calls `perturb`.
- `StatisticsLayer.perturb` computes y = x + Δμ + Δσ·(x − μ) / σ, where (Δμ, Δσ) = `rule((μ, σ))`.
- `NoiseLayer` only adds speed: it replaces the `rule` of DSU and AdvStyle with an equivalent fused kernel.

Pickled models store the instance attributes of these classes by name, including the private ones.
"""

import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from advstyle import ops
from advstyle.errors import InputError, make_unknown_name_error
from advstyle.layers.distributed import add_zero_gradients, shift_noise_by_rank

LAYOUTS = ("channels_first", "channels_last")


class StyleLayer(nn.Module):
    """Perturbs the style of a feature map in training mode, and is the identity in eval mode.

    Args:
        p: The probability that a call perturbs. One Bernoulli sample applies to the whole batch.
        clean_share: The fraction of each batch, from index 0, that is never perturbed.
        layout: `channels_first` for `(B, C, *spatial)` in any memory format, or `channels_last` for
            `(B, *spatial, C)` and `(B, tokens, C)`.
        prefix_tokens: The number of leading tokens (class, registers) that are neither measured nor changed.

    Raises:
        InputError: `layout` is unknown, or a numeric option is out of range.
    """

    placement: ClassVar[str] = "all"
    """Where `attach` inserts the method: after `all` stages, the `early` stages, or `convolutions`."""

    needs_batch: ClassVar[bool] = True
    """Whether the method requires a batch size above 1."""

    clean_share: float = 0.0
    _mask: Tensor | None = None  # (B,) bool, from `set_mask`

    def __init__(
        self, p: float = 0.5, *, clean_share: float = 0.0, layout: str = "channels_first", prefix_tokens: int = 0
    ) -> None:
        super().__init__()
        if layout not in LAYOUTS:
            raise make_unknown_name_error("layout", layout, LAYOUTS)
        self.p = validate_range("p", p, 0, 1)
        self.clean_share = validate_range("clean_share", clean_share, 0, 1)
        self.layout = layout
        self.prefix_tokens = int(validate_range("prefix_tokens", prefix_tokens, 0))
        self._warned = False  # Whether the warning for a batch size of 1 has been issued.

    def forward(self, x: Tensor) -> Tensor:
        """Perturb `x` with probability `p` in training mode.

        Args:
            x: A feature map in `layout`.

        Returns:
            A tensor with the shape, dtype and memory format of `x`.

        Raises:
            InputError: `x` has fewer than three dimensions, or a batch size that does not match the mask.
        """
        if not self.training or x.numel() == 0:
            return x
        if x.dim() < 3:
            raise InputError(
                f"{type(self).__name__} needs a batch, a channel and a spatial axis, but got the shape "
                f"{tuple(x.shape)}. Insert it before the pooling layer."
            )
        planes = x.flatten(1, -2).mT if self.layout == "channels_last" else x.flatten(2)  # (B, C, N)
        if self.prefix_tokens:
            planes = planes[..., self.prefix_tokens :]
        self.prepare_batch(planes)
        on = self._sample_gate(x)
        if on is None:
            return add_zero_gradients(x, list(self.parameters()))
        return self._perturb_feature_map(x, planes, on)

    def prepare_batch(self, planes: Tensor) -> None:
        """Inspect every training batch, whether or not it is perturbed. The default does nothing.

        Args:
            planes: `(B, C, N)`.
        """

    def perturb(self, planes: Tensor, on: Tensor | float) -> Tensor:
        """Apply the method. A subclass implements this.

        Args:
            planes: `(B, C, N)`.
            on: 1, or 0 if the result must equal `planes`. It is a scalar tensor in a captured graph.

        Returns:
            The perturbed planes, `(B, C, N)`.
        """
        raise NotImplementedError

    def _sample_gate(self, x: Tensor) -> Tensor | float | None:
        """Return the argument `on` of `perturb`, or None to skip this call.

        A captured graph cannot branch, so there the Bernoulli sample is a tensor that multiplies the perturbation.
        """
        if self.needs_batch and len(x) == 1:
            if not torch.compiler.is_compiling() and not self._warned:
                self._warned = True
                message = "takes its styles from the other samples, so it does not change a batch of one."
                warnings.warn(f"{type(self).__name__} {message}", stacklevel=1)
            return None
        if self.p == 1:
            return 1.0
        is_active = sample_bernoulli(self.p, x)
        if isinstance(is_active, Tensor):
            return is_active.float()
        return 1.0 if is_active else None

    def _perturb_feature_map(self, x: Tensor, planes: Tensor, on: Tensor | float) -> Tensor:
        """Perturb `planes`, and restore the prefix tokens and the shape of `x`."""
        output = self._perturb_with_mask(planes, on)  # (B, C, N)
        if self.layout == "channels_last":
            output = output.mT  # (B, N, C)
            if self.prefix_tokens:
                prefix = x.flatten(1, -2)[:, : self.prefix_tokens]
                output = torch.cat([prefix, output], 1)
        elif self.prefix_tokens:
            prefix = x.flatten(2)[..., : self.prefix_tokens]
            output = torch.cat([prefix, output], 2)
        return output.reshape(x.shape)

    def _perturb_with_mask(self, planes: Tensor, on: Tensor | float) -> Tensor:
        """Call `perturb`, and restore the samples that the mask excludes."""
        sample_mask = self._build_sample_mask(len(planes), planes.device)
        output = self.perturb(planes, on)
        if not isinstance(output, Tensor) or output.shape != planes.shape:
            raise InputError(f"{type(self).__name__}.perturb must return a tensor of the shape {tuple(planes.shape)}.")
        return output if sample_mask is None else torch.where(sample_mask[:, None, None], output, planes)

    def _build_sample_mask(self, batch_size: int, device: torch.device) -> Tensor | None:
        """Combine `set_mask` and `clean_share` into a `(B,)` mask of the samples to perturb, or None for all."""
        user_mask = None if self._mask is None else repeat_to_batch(self._mask, batch_size, device, "set_mask")
        if not self.clean_share:
            return user_mask
        clean_count = int(self.clean_share * batch_size)
        tail_mask = torch.arange(batch_size, device=device) >= clean_count
        return tail_mask if user_mask is None else tail_mask & user_mask

    def extra_repr(self) -> str:
        return f"p={self.p:.3g}, layout={self.layout}"


class StatisticsLayer(StyleLayer):
    """A style layer that adds the result of `rule` to the mean and standard deviation of each plane."""

    eps: ClassVar[float] = 1e-6
    """Added to each variance before the square root."""

    detach_statistics: ClassVar[bool] = False
    """Whether to stop the gradient through the statistics."""

    def rule(self, stats: Tensor) -> Tensor:
        """Compute the change (Δμ, Δσ) of the statistics. A subclass implements this.

        Args:
            stats: `(2, B, C)` in float32 or wider: the means μ, then the standard deviations σ.

        Returns:
            A new tensor that broadcasts to `(2, B, C)`.
        """
        raise NotImplementedError

    def perturb(self, planes: Tensor, on: Tensor | float) -> Tensor:
        """Compute y = x + Δμ + Δσ·(x − μ) / σ. See `StyleLayer.perturb`."""
        sample_mask = self._build_gated_mask(planes, on)
        return ops.restyle_planes(
            planes, self.rule, eps=self.eps, detach=self.detach_statistics, sample_mask=sample_mask
        )

    def _build_gated_mask(self, planes: Tensor, on: Tensor | float) -> Tensor | None:
        """Combine the sample mask with `on` into a `(B,)` or scalar bool tensor, or None to perturb all samples."""
        sample_mask = self._build_sample_mask(planes.shape[0], planes.device)
        if not isinstance(on, Tensor):
            return sample_mask
        return on.bool() if sample_mask is None else sample_mask & on.bool()

    def _perturb_with_mask(self, planes: Tensor, on: Tensor | float) -> Tensor:
        # Unless it is overridden, `perturb` masks (Δμ, Δσ), which saves a pass over the planes.
        if type(self).perturb is StatisticsLayer.perturb:
            return self.perturb(planes, on)
        return super()._perturb_with_mask(planes, on)


_fusable_methods: set[Any] = {StatisticsLayer.perturb}


def mark_fusable[Method: Callable[..., Any]](method: Method) -> Method:
    """Declare that the kernels of `ops.noise` reproduce `method`. A layer that overrides it runs unfused.

    Args:
        method: A method of a `NoiseLayer`.

    Returns:
        `method`, unchanged.
    """
    _fusable_methods.add(method)
    return method


class NoiseLayer(StatisticsLayer):
    """A layer whose `rule` is Gaussian noise times a per-channel scale.

    Where it is supported, a fused kernel replaces `rule`. It consumes the same random numbers.
    """

    _fused_method_names: tuple[str, ...] = ("perturb", "rule")  # The methods that the kernel replaces.
    _latest: Tensor | None = None  # Σ of the latest call that perturbed, if the layer learns one.

    def _make_noise_rule(self, planes: Tensor) -> ops.NoiseRule:
        """Describe this call to the kernel. Consume the random numbers that `rule` consumes before the noise."""
        raise NotImplementedError

    def _get_sigma(self) -> Tensor | None:
        """Return the learned parameter, if the layer has one."""
        return None

    def _can_fuse(self, planes: Tensor) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or self.detach_statistics:
            return False
        for name in self._fused_method_names:
            function = getattr(getattr(self, name), "__func__", None)
            if function not in _fusable_methods:  # A subclass or an instance attribute overrides it.
                return False
        return ops.can_fuse_noise(planes, self._get_sigma())

    def _perturb_feature_map(self, x: Tensor, planes: Tensor, on: Tensor | float) -> Tensor:
        # The kernel can write the output in the shape of `x`, which saves the reshapes and their gradients.
        if self._can_fuse(planes) and ops.is_dense_view(planes, x):
            return self._add_fused_noise(x, planes, on)
        return super()._perturb_feature_map(x, planes, on)

    def _perturb_with_mask(self, planes: Tensor, on: Tensor | float) -> Tensor:
        if not self._can_fuse(planes):
            return super()._perturb_with_mask(planes, on)
        planes = ops.to_dense_layout(planes)
        return self._add_fused_noise(planes, planes, on)

    def _add_fused_noise(self, x: Tensor, planes: Tensor, on: Tensor | float) -> Tensor:
        rule = self._make_noise_rule(planes)
        noise = torch.randn((2, *planes.shape[:2]), dtype=torch.float32, device=planes.device)  # (2, B, C)
        noise = shift_noise_by_rank(noise)
        sample_mask = self._build_gated_mask(planes, on)
        output, scales = ops.add_noise(x, planes, noise, rule, self.eps, sample_mask)
        if scales is not None and rule.sigma is not None:
            self._latest = scales
        return output


def set_mask(model: nn.Module, mask: Tensor | None) -> None:
    """Select the images that the style layers of `model` may perturb in subsequent batches.

    The other images pass unchanged, but still contribute their statistics.

    Args:
        model: A module that contains style layers.
        mask: A `(B,)` bool tensor, or None for all images. It is not copied, so a CUDA graph sees in-place updates.

    Raises:
        InputError: `mask` is neither None nor a non-empty, one-dimensional bool tensor.
    """
    is_valid = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim() == 1 and len(mask) > 0
    if mask is not None and not is_valid:
        raise InputError(
            f"set_mask: mask must be None or a bool tensor with one value for each image, not {describe_value(mask)}."
        )
    for layer in model.modules():
        if isinstance(layer, StyleLayer):
            layer._mask = mask


def describe_value(value: object) -> str:
    """Describe an invalid argument for an error message.

    Args:
        value: The argument.

    Returns:
        The dtype and shape of a tensor, or the type of any other value.
    """
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a value of type {type(value).__name__}"


def validate_range(name: str, value: float, low: float, high: float = math.inf) -> float:
    """Validate a numeric option.

    Args:
        name: The option's name, for the error message.
        value: The option's value.
        low: The inclusive lower limit.
        high: The inclusive upper limit.

    Returns:
        `value`, unchanged.

    Raises:
        InputError: `value` is not a finite number within the limits.
    """
    if not (isinstance(value, Real) and low <= value <= high and math.isfinite(value)):
        limits = f"from {low:g} to {high:g}" if math.isfinite(high) else f"of at least {low:g}"
        raise InputError(f"The option {name} must be a number {limits}, not {value!r}.")
    return value


def repeat_to_batch(values: Tensor, batch_size: int, device: torch.device, setter_name: str) -> Tensor:
    """Tile per-image values over a batch that can hold several views of the same images.

    Args:
        values: One value for each distinct image.
        batch_size: B.
        device: The device of the result.
        setter_name: The function that received `values`, for the error message.

    Returns:
        `(B,)`.

    Raises:
        InputError: `batch_size` is not a multiple of `len(values)`.
    """
    if batch_size % len(values):
        raise InputError(f"{setter_name} was given {len(values)} values, but the batch holds {batch_size} images.")
    values = values.to(device)
    return values if batch_size == len(values) else values.repeat(batch_size // len(values))


def compute_batch_std(stats: Tensor, eps: float) -> Tensor:
    """Compute S, the standard deviation of each statistic over the batch, from the biased variance.

    Args:
        stats: `(2, B, C)`.
        eps: Added to the variance before the square root.

    Returns:
        `(2, 1, C)`.
    """
    centered = stats - stats.mean(1, keepdim=True)
    variance = (centered * centered).mean(1, keepdim=True)
    return (variance + eps).sqrt()


def sample_noise(stats: Tensor) -> Tensor:
    """Sample standard normal noise that differs between distributed ranks, even if they share a seed.

    Args:
        stats: `(2, B, C)`.

    Returns:
        A tensor with the shape, dtype and device of `stats`.
    """
    return shift_noise_by_rank(torch.randn_like(stats))


def sample_bernoulli(probability: float, x: Tensor) -> Tensor | bool:
    """Sample one Bernoulli value from PyTorch's generators, whose state activation checkpointing restores.

    Args:
        probability: The probability of True.
        x: A tensor on the layer's device.

    Returns:
        A scalar bool tensor on that device during graph capture, and otherwise a Python bool.
    """
    if is_capturing_graph(x):
        return torch.rand((), device=x.device) < probability
    uniform: Any = torch.rand((), device="cpu").tolist()  # Unlike `item`, `tolist` dispatches no operation.
    return bool(uniform < probability)


def is_capturing_graph(x: Tensor) -> bool:
    """Check whether Python control flow on tensor values is unavailable.

    Args:
        x: A tensor on the layer's device.

    Returns:
        True during `torch.compile` tracing and CUDA graph capture.
    """
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())
