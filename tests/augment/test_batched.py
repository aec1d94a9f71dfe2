import pytest
import torch
from torchvision.transforms.v2 import functional as TF

from advstyle.augment import AUGMENTS, geometry, photometric


@pytest.fixture
def images():
    return torch.rand(1, 3, 24, 16).expand(200, -1, -1, -1)


@pytest.mark.parametrize("name", [name for name in AUGMENTS.list_names() if name not in ("none", "flip-no-flip")])
def test_augment_samples_parameters_per_image(name, images):
    before = images.clone()
    output = AUGMENTS[name](images)
    assert output.shape == images.shape
    assert len(output.unique(dim=0)) > 1
    assert torch.equal(images, before)
    assert output.isfinite().all()


def test_paper_augment_flips_half_and_enlarges_half():
    ramp = torch.linspace(0, 1, 64).expand(400, 3, 64, 64)
    slopes = (geometry.translate_randomly(ramp)[:, 0, 32, 30:32].diff() * 63).round(decimals=2).flatten()
    values, counts = slopes.unique(return_counts=True)
    assert values.tolist() == pytest.approx([-1, -0.89, 0.89, 1])
    assert counts.min() > 70


def test_resized_crop_respects_min_area():
    ramp = torch.linspace(0, 1, 64)
    output = geometry.crop_and_resize(
        torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64)]).expand(300, -1, -1, -1), 0.8
    )
    area = (output.amax((2, 3)) - output.amin((2, 3))).prod(1)
    assert 0.79 < area.min() < 0.82
    assert area.max() > 0.98


def test_grayscale_matches_torchvision(images):
    torch.testing.assert_close(photometric.to_grayscale(images), TF.rgb_to_grayscale(images), atol=2e-4, rtol=0)


def test_hue_rotation_keeps_gray_and_reaches_all_primaries():
    pixels = torch.tensor([[0.6, 0.4], [0.3, 0.4], [0.3, 0.4]])[None, :, None].expand(100, -1, -1, -1)
    output = photometric.jitter_color(pixels, 0, 0, hue=0.5)
    torch.testing.assert_close(output[..., 1], pixels[..., 1])
    assert output[..., 0, 0].argmax(1).unique().tolist() == [0, 1, 2]


def test_amplitude_mixing_keeps_the_phase():
    images = 0.4 + 0.2 * torch.rand(2, 3, 8, 9)
    spectrum = torch.fft.fft2(images)
    mixed = torch.fft.fft2(photometric.mix_amplitudes(images, torch.tensor([1, 0]), torch.tensor(0.25)))
    torch.testing.assert_close(
        mixed, torch.polar(0.75 * spectrum.abs() + 0.25 * spectrum.abs().flip(0), spectrum.angle())
    )
