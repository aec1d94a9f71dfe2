"""AdvStyle: Zhang et al., "Adversarial Style Augmentation for Domain Generalization", arXiv 2301.12643.

With μ and σ the mean and standard deviation of each plane (Eq. 1–2), and ε ~ N(0, 1) per sample and channel:

    y     = σ_adv · (x − μ) / σ + μ_adv      (Eq. 8)
    μ_adv = μ + ε_μ · GRL(Σ_μ, λ)            (Eq. 9)
    σ_adv = σ + ε_σ · GRL(Σ_σ, λ)            (Eq. 10)

GRL is the gradient reversal layer, so the optimizer that minimizes the loss over the weights maximizes it over Σ.
`AdvStyle.rule` returns the noise terms of Eq. 9–10, and `base.StatisticsLayer.perturb` applies Eq. 8.

Two things differ from these equations. As in the authors' code, some calls use DSU's scale S, the standard deviation
of μ and σ over the batch, instead of Σ. And unless `strength` is None, Σ is bounded:

    Σ = strength · √(S² + (σ̄ / 4)²) · (1 + 0.75 · tanh(θ / rms(θ)))

where θ is the parameter `sigma`, and σ̄ is the mean of σ over the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from advstyle.errors import InputError
from advstyle.layers.base import (
    NoiseLayer,
    StyleLayer,
    compute_batch_std,
    is_capturing_graph,
    mark_fusable,
    sample_bernoulli,
    sample_noise,
    validate_range,
)
from advstyle.layers.distributed import add_to_shard, average_over_ranks, is_distributed
from advstyle.layers.methods import METHODS
from advstyle.ops import NoiseRule, ScaleBound, compute_plane_statistics

_STD_FLOOR_RATIO = 0.25  # The multiple of σ̄ that gives Σ a useful size when S is near zero.
_MAX_MODULATION = 0.75  # The largest relative change that θ can make to a bounded Σ.
_MIN_BATCH_STD_RATIO = 0.02  # Below this ratio of ‖S‖ to ‖σ̄‖, the samples of a batch count as identical.


@METHODS.register("advstyle")
class AdvStyle(NoiseLayer):
    """Adds Gaussian noise to each plane's statistics, with scales Σ that learn to increase the loss (Eq. 8–10).

    Args:
        channels: C, the number of channels.
        p: The probability that a call perturbs.
        dsu_share: The fraction of perturbing calls that use DSU's scale S instead of Σ. With the defaults,
            identity, adversarial and DSU calls each have probability 1/3, as in the authors' code.
        reversal: λ. The gradient of `sigma` is multiplied by −λ.
        strength: The multiplier of the bound on Σ, which makes its size independent of the optimizer, the learning
            rate and the number of steps. `sigma` then starts at zero, and its direction distributes the noise over
            the channels. With None, as in the paper, `sigma` is Σ itself, is initialized to S of the first finite
            batch, and is unbounded.
        **options: `clean_share`, `layout` and `prefix_tokens`, as in `StyleLayer`.

    Raises:
        InputError: An option is out of range.

    >>> y = AdvStyle(64)(torch.randn(8, 64, 14, 14))
    """

    batch_std_component: ClassVar[str | None] = None
    """The component of Σ that S supplies in a variant: its `norm` or its `direction` over the channels."""

    needs_batch = False
    _fused_method_names = ("perturb", "rule", "scales")
    _sharded: Tensor | None = None  # The DTensor behind `sigma`, while FSDP has replaced it with a gathered copy.

    def __init__(
        self,
        channels: int,
        p: float = 2 / 3,
        *,
        dsu_share: float = 0.5,
        reversal: float = 5.0,
        strength: float | None = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(p, **options)
        self.channels = int(validate_range("channels", channels, 1))
        self.dsu_share = validate_range("dsu_share", dsu_share, 0, 1)
        self.reversal = validate_range("reversal", reversal, 0)
        self.strength = None if strength is None else validate_range("strength", strength, 0)
        self.sigma = nn.Parameter(torch.zeros(2, self.channels))  # Row 0 is for μ, and row 1 for σ.
        self._started = False  # Caches that `sigma` is initialized. An all-zero `sigma` is uninitialized.

    @mark_fusable
    def rule(self, stats: Tensor) -> Tensor:
        """Compute the noise terms of Eq. 9–10.

        Args:
            stats: (μ, σ), `(2, B, C)`.

        Returns:
            ε·Σ, or ε·S in a DSU call, `(2, B, C)`.
        """
        use_dsu = self._sample_dsu_flag(stats)
        scales = self._select_scales(use_dsu, stats, self.sigma)  # (2, 1, C)
        return scales * sample_noise(stats)

    def _sample_dsu_flag(self, x: Tensor) -> Tensor | bool:
        return sample_bernoulli(self.dsu_share, x) if self.dsu_share else False

    def _select_scales(self, use_dsu: Tensor | bool, stats: Tensor, sigma: Tensor) -> Tensor:
        """Return S if `use_dsu`, and otherwise Σ, as `(2, 1, C)`."""
        theta = sigma.to(stats.dtype)[:, None]  # (2, 1, C)
        theta = reverse_gradient(theta, self.reversal)
        scales = self.scales(theta, stats)
        if not torch.compiler.is_compiling():
            self._latest = scales.detach()
        if isinstance(use_dsu, Tensor):
            return torch.where(use_dsu, compute_batch_std(stats, self.eps), scales)
        if use_dsu:
            return compute_batch_std(stats, self.eps) + 0 * scales  # DDP requires a gradient for `sigma`.
        return scales

    @mark_fusable
    def scales(self, sigma: Tensor, stats: Tensor) -> Tensor:
        """Compute Σ.

        Args:
            sigma: θ after gradient reversal, `(2, 1, C)`.
            stats: (μ, σ), `(2, B, C)`.

        Returns:
            `(2, 1, C)`.
        """
        learned_scale = self._apply_bound(sigma, stats)
        if self.batch_std_component is None:
            return learned_scale
        batch_std = compute_batch_std(stats, self.eps)
        if self.batch_std_component == "norm":
            direction, intensity = learned_scale, batch_std
        else:
            direction, intensity = batch_std, learned_scale
        intensity_norm = intensity.norm(dim=2, keepdim=True)  # (2, 1, 1)
        direction_norm = direction.norm(dim=2, keepdim=True).clamp(min=1e-12)
        return direction * (intensity_norm / direction_norm)

    def _apply_bound(self, theta: Tensor, stats: Tensor) -> Tensor:
        """Map θ to the bounded Σ of the module docstring, or return θ if `strength` is None."""
        if self.strength is None:
            return theta
        # Keep the gradient through `stats`. If the noise scale were detached, the network could reduce the loss by
        # increasing the activation magnitude without bound.
        batch_std = compute_batch_std(stats, self.eps)  # (2, 1, C)
        std_floor = _STD_FLOOR_RATIO * stats[1].mean(0)  # (C,)
        base_scale = torch.hypot(batch_std, std_floor) * self.strength
        with torch.no_grad():
            # θ is the sum of the optimizer's steps, so dividing by its RMS cancels the learning rate.
            theta_rms = theta.square().mean(2, keepdim=True).sqrt()  # (2, 1, 1)
            multiplier = 1 + _MAX_MODULATION * torch.tanh(theta / (theta_rms + 1e-20))
        multiplier = multiplier + (theta - theta.detach())  # Straight-through estimator: the gradient to θ is 1.
        return base_scale * multiplier

    def _get_sigma(self) -> Tensor:
        return self.sigma

    def _make_noise_rule(self, planes: Tensor) -> NoiseRule:
        use_dsu = self._sample_dsu_flag(planes)
        bound = None if self.strength is None else ScaleBound(self.strength, _STD_FLOOR_RATIO, _MAX_MODULATION)
        return NoiseRule(
            compute_scales=partial(self._select_scales, use_dsu),
            sigma=self.sigma.float().contiguous(),
            use_batch_std=use_dsu,
            reversal=self.reversal,
            bound=bound,
            batch_std_component=self.batch_std_component,
        )

    def prepare_batch(self, planes: Tensor) -> None:
        """Validate the channel count, and initialize an unbounded Σ from the first batch.

        Args:
            planes: `(B, C, N)`.

        Raises:
            InputError: C differs from `channels`.
        """
        if planes.shape[1] != self.channels:
            raise InputError(
                f"AdvStyle was built for {self.channels} channels, but with layout={self.layout!r} its "
                f"input has {planes.shape[1]}."
            )
        if self.strength is None and not self._started:
            self._initialize_sigma(compute_plane_statistics(planes, self.eps))

    @torch.no_grad()
    def _initialize_sigma(self, stats: Tensor) -> None:
        """Set an all-zero `sigma` to S, or to σ̄ / 4 if the samples are identical. It has no branch on tensor values."""
        batch_std = compute_batch_std(stats, self.eps)[:, 0]  # (2, C)
        feature_scale = stats[1].mean(0)  # σ̄, (C,)
        # On a 1×1 map σ is only √eps, so add the magnitude of the means.
        has_spatial_variance = feature_scale.max() > 2 * self.eps**0.5
        feature_scale = torch.where(has_spatial_variance, feature_scale, stats[0].abs().mean(0) + feature_scale)
        threshold = _MIN_BATCH_STD_RATIO * feature_scale.norm() + 2 * (self.eps * self.channels) ** 0.5
        has_identical_samples = batch_std[0].norm() < threshold
        initial_sigma = torch.where(has_identical_samples, _STD_FLOOR_RATIO * feature_scale, batch_std)  # (2, C)
        average_over_ranks(initial_sigma)

        # If `initial_sigma` contains inf or NaN, leave `sigma` at zero and initialize it from the next batch.
        should_initialize = initial_sigma.isfinite().all() & ~self.sigma.any()
        increment = torch.where(should_initialize, initial_sigma, 0)
        self.sigma.add_(increment)
        if self._sharded is not None:
            add_to_shard(self._sharded, increment)

        if not is_capturing_graph(stats):
            self._started = bool(self.sigma.any())
        elif is_distributed():  # Changing the flag causes one recompilation, but saves an all-reduce in every step.
            self._started = True

    def __setattr__(self, name: str, value: Any) -> None:
        # During a pass, `fully_shard` replaces `sigma` with a gathered copy and later discards writes to that copy.
        # Record the replaced DTensor, so that `_initialize_sigma` can update it too.
        if name == "sigma":
            previous = self._parameters.get(name)
            is_dtensor = hasattr(previous, "device_mesh")
            vars(self)["_sharded"] = previous if is_dtensor else None  # `vars` avoids registering a parameter.
        super().__setattr__(name, value)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._started = False  # The loaded `sigma` can be all zero.
        super()._load_from_state_dict(*args, **kwargs)

    def compute_scale_rms(self) -> float | None:
        """Compute the size of Σ, for logging.

        Returns:
            The root mean square of Σ in the latest uncompiled call that perturbed, or None if there was none.
        """
        if self._latest is None:
            return None
        return self._latest.square().mean().sqrt().item()

    def extra_repr(self) -> str:
        return f"{self.channels}, {super().extra_repr()}, strength={self.strength}, reversal={self.reversal}"


def reverse_gradient(x: Tensor, weight: float) -> Tensor:
    """Apply the gradient reversal layer of Ganin and Lempitsky (ICML 2015).

    Args:
        x: Any tensor.
        weight: λ.

    Returns:
        The value of `x`. The backward pass multiplies its gradient by −λ.
    """
    constant = x.detach()
    return torch.add(constant, x - constant, alpha=-weight)


# The maximization step of AdvStyle's iterative form (Eq. 7, and step A of Fig. 2).


def get_style_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Collect the learned parameters of the style layers.

    Args:
        model: Any module.

    Returns:
        The parameters of every `StyleLayer` in `model`, in module order.
    """
    style_layers = [module for module in model.modules() if isinstance(module, StyleLayer)]
    return [parameter for layer in style_layers for parameter in layer.parameters()]


def ascend(model: nn.Module, loss: Callable[[], Tensor], lr: float | Tensor, steps: int = 3) -> None:
    """Increase the loss by SGD on the style layers' parameters: the inner maximization of AdvStyle's Eq. 7.

    No weight gradient is computed, and no `.grad` changes. A step whose gradient is not finite is skipped.

    Args:
        model: A module that contains AdvStyle layers.
        loss: Runs a forward pass and returns the loss. With DDP it should call the unwrapped module, because this
            function averages the gradients over the ranks.
        lr: The learning rate.
        steps: The number of SGD steps.

    Raises:
        InputError: No style layer of `model` has a parameter.

    >>> ascend(model, lambda: criterion(model(images), labels), lr=0.001)
    """
    parameters = get_style_parameters(model)
    if not parameters:
        raise InputError("model has no style layer with learned scales. Call advstyle.attach(model) first.")
    # The layers reverse the gradient, so a descent step increases the loss. `lr` is in the parameter group because
    # the constructor validates its own `lr` argument, which would synchronize with the device for a tensor.
    optimizer = torch.optim.SGD([{"params": parameters, "lr": lr}], fused=True)
    original_grads = [parameter.grad for parameter in parameters]
    sizes = [parameter.numel() for parameter in parameters]
    for _ in range(steps):
        grads = torch.autograd.grad(loss(), parameters, materialize_grads=True)
        flat_grad = torch.cat([grad.flatten() for grad in grads])
        average_over_ranks(flat_grad)
        flat_grad = torch.where(flat_grad.isfinite().all(), flat_grad, 0)  # No GradScaler checks these steps.
        for parameter, grad in zip(parameters, flat_grad.split(sizes), strict=True):
            parameter.grad = grad.view_as(parameter)
        optimizer.step()
    for parameter, original_grad in zip(parameters, original_grads, strict=True):
        parameter.grad = original_grad
