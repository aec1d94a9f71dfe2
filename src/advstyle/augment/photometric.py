"""Color, tone and texture augmentations, which keep shapes in position."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from advstyle.augment.sampling import apply_with_probability, sample_uniform


def to_grayscale(images: Tensor) -> Tensor:
    """Return the luma (ITU-R 601) as `(B, 1, H, W)`."""
    red, green, blue = images.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def jitter_color(images: Tensor, brightness: float, contrast: float, saturation: float = 0, hue: float = 0) -> Tensor:
    """Apply torchvision's `ColorJitter` ranges, in the order of the arguments. Hue rotates about the gray axis."""
    images = (images * sample_uniform(images, 1 - brightness, 1 + brightness)).clamp_(0, 1)
    mean_luma = to_grayscale(images).mean((2, 3), keepdim=True)
    images = images.lerp(mean_luma, sample_uniform(images, -contrast, contrast)).clamp_(0, 1)
    if saturation:
        images = images.lerp(to_grayscale(images), sample_uniform(images, -saturation, saturation)).clamp_(0, 1)
    if hue:
        # Rodrigues' rotation formula, about the axis (1, 1, 1).
        angle = sample_uniform(images, -hue, hue) * (2 * math.pi)
        gray = images.mean(1, keepdim=True)
        cross_term = (images.roll(1, 1) - images.roll(-1, 1)) * (angle.sin() / math.sqrt(3))
        images = (gray.lerp(images, angle.cos()) + cross_term).clamp_(0, 1)
    return images


def apply_tone_curve(images: Tensor) -> Tensor:
    """Map each channel through a random cosine. This inverts, solarizes and recolors, and keeps edges in position."""
    shape = (len(images), 3, 1, 1)
    frequency = sample_uniform(images, 0.5, 2.0) + 0.5 * torch.randn(shape, device=images.device)
    phase = sample_uniform(images, 0, 2) + 0.25 * torch.randn(shape, device=images.device)
    return (images * (math.pi * frequency) + math.pi * phase).cos_().mul_(0.5).add_(0.5)


def posterize_images(images: Tensor) -> Tensor:
    """Quantize each image to between 2 and 5 levels per channel."""
    step_count = sample_uniform(images, 1, 5).floor_()
    return (images * step_count).round_() / step_count


def apply_color_cast(images: Tensor) -> Tensor:
    """Simulate another exposure, white balance or stain with a random gamma, contrast and offset per channel."""

    def sample_noise(shared_std: float, channel_std: float) -> Tensor:
        noise = torch.randn(len(images), 4, 1, 1, device=images.device)
        return shared_std * noise[:, :1] + channel_std * noise[:, 1:]

    images = images.clamp(min=1e-3) ** sample_noise(0.3, 0.2).exp()
    mean = images.mean((2, 3), keepdim=True)
    contrast = sample_noise(0.3, 0.2).exp()
    return ((images - mean) * contrast + mean + sample_noise(0.1, 0.1)).clamp_(0, 1)


def apply_random_convolution(images: Tensor, max_repeats: int = 3) -> Tensor:
    """Apply a random 3×3 convolution and contrast to each image, 1 to `max_repeats` times.

    After Xu et al., ICLR 2021, and Choi et al., CVPR 2023.
    """
    batch_size, channels, height, width = images.shape
    kernel = torch.randn(batch_size * channels * channels, 1, 3, 3, device=images.device)
    gain, bias = torch.randn(2, batch_size, channels, 1, 1, device=images.device) * 0.5
    output = images.contiguous() * 2 - 1
    for repeat in range(max_repeats):
        padded = F.pad(output.reshape(1, -1, height, width), (1, 1, 1, 1), mode="replicate")
        # A depthwise convolution and a sum over input channels is faster than many small groups.
        filtered = F.conv2d(padded, kernel, groups=batch_size * channels)
        filtered = filtered.reshape(batch_size, channels, -1, height, width).sum(1)
        filtered = torch.tanh(_standardize_channels(filtered) * (gain + 0.3 * gain.sign()) + bias)
        output = apply_with_probability(0.5, filtered, output) if repeat else filtered
    return output * 0.5 + 0.5


def extract_edges(images: Tensor) -> Tensor:
    """Return `(B, 1, H, W)` dark lines on white where the luma gradient exceeds a random threshold."""
    luma = F.pad(to_grayscale(images), (2, 2, 2, 2), mode="replicate")
    smoothed = F.avg_pool2d(luma, 3, stride=1)
    grad_x = smoothed[..., 1:-1, 2:] - smoothed[..., 1:-1, :-2]
    grad_y = smoothed[..., 2:, 1:-1] - smoothed[..., :-2, 1:-1]
    magnitude = torch.hypot(grad_x, grad_y)
    normalized = magnitude / (magnitude.square().mean((2, 3), keepdim=True).sqrt() + 1e-4)
    threshold = sample_uniform(images, 0.3, 1.5)
    return 1 - ((normalized - threshold) * sample_uniform(images, 0.5, 2.0)).clamp_(0, 1)


def overlay_clutter(images: Tensor) -> Tensor:
    """Blend each image with multi-scale color noise."""
    batch_size, _, height, width = images.shape
    pattern = torch.zeros(batch_size, 3, 2, 2, device=images.device)
    octave_gain = sample_uniform(images, 0.5, 0.9)
    for octave, resolution in enumerate((3, 8, 20, 48)):
        noise = torch.randn(batch_size, 4, resolution, resolution, device=images.device)
        color_noise = noise[:, :1] + 0.5 * noise[:, 1:]
        pattern = F.interpolate(pattern, resolution, mode="bilinear") + color_noise * octave_gain**octave
    pattern = F.interpolate(torch.sigmoid(2 * pattern), (height, width), mode="bilinear")
    return images.lerp(apply_with_probability(0.5, images * pattern, pattern), sample_uniform(images, 0.2, 0.7))


def mix_amplitudes(images: Tensor, partners: Tensor, weight: Tensor) -> Tensor:
    """Keep each image's Fourier phase, and interpolate its amplitude by `weight` towards `images[partners]`."""
    spectrum = torch.fft.rfft2(images)
    amplitude = spectrum.abs()
    mixed = torch.polar(amplitude.lerp(amplitude[partners], weight), spectrum.angle())
    return torch.fft.irfft2(mixed, s=images.shape[2:]).clamp_(0, 1)


def perturb_sharpness(images: Tensor) -> Tensor:
    """Simulate another lens or sensor: blur, sharpen or add noise to each image."""
    blurred = _blur_by_resampling(images, 2).lerp(_blur_by_resampling(images, 4), sample_uniform(images))
    sharpened = images.lerp(blurred, sample_uniform(images, -3, 0))
    noisy = images + sample_uniform(images, 0, 0.06) * torch.randn_like(images)
    return apply_with_probability(0.5, blurred, apply_with_probability(0.6, sharpened, noisy)).clamp_(0, 1)


def replace_background(images: Tensor) -> Tensor:
    """Replace the area outside a random ellipse near the center with color noise."""
    height, width = images.shape[2:]
    y = torch.linspace(-1, 1, height, device=images.device)[:, None]
    x = torch.linspace(-1, 1, width, device=images.device)
    y = (y - sample_uniform(images, -0.15, 0.15)) / sample_uniform(images, 0.55, 1)
    x = (x - sample_uniform(images, -0.15, 0.15)) / sample_uniform(images, 0.55, 1)
    solid_color = torch.rand_like(images[..., :1, :1]).expand_as(images)
    background = overlay_clutter(overlay_clutter(solid_color))
    return background.lerp(images, (5.5 - 5 * (x**2 + y**2)).clamp_(0, 1))


def _standardize_channels(images: Tensor) -> Tensor:
    variance, mean = torch.var_mean(images, dim=(2, 3), correction=0, keepdim=True)
    return (images - mean) * (variance + 1e-5).rsqrt()


def _blur_by_resampling(images: Tensor, factor: int) -> Tensor:
    size = images.shape[2:]
    reduced = F.interpolate(images, [math.ceil(side / factor) for side in size], mode="area")
    return F.interpolate(reduced, size, mode="bilinear")
