import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from advstyle import InputError, StyleAugment
from advstyle.augment.style import DEFAULT_STYLES, STYLES
from tests.tiny import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("shape", [(6, 3, 20, 31), (6, 1, 9, 8), (3, 1, 1)])
def test_every_style_keeps_the_shape_and_the_range_and_leaves_its_input(style, shape, device):
    images = torch.rand(shape, device=device)
    before, out = images.clone(), StyleAugment(1, style)(images)
    assert out.shape == shape and 0 <= out.min() <= out.max() <= 1 and torch.equal(images, before)
    assert len(shape) == 3 or not torch.allclose(out, images)


@pytest.mark.parametrize("style", sorted(set(DEFAULT_STYLES)))
def test_no_pixel_moves(style):
    def apply_style(images):
        torch.manual_seed(0)
        return StyleAugment(1, style)(images)

    blank = torch.full((16, 3, 64, 64), 0.4)
    marked = blank.clone()
    marked[..., 4:12, 48:56] = 0.7
    change = (apply_style(marked) - apply_style(blank)).abs().mean((0, 1))
    rows, columns = (change > change.max() / 2).nonzero().float().mean(0)
    assert (rows.item(), columns.item()) == pytest.approx((7.5, 51.5), abs=0.5)


def test_a_share_p_of_the_images_changes_and_none_in_eval_mode():
    images = torch.rand(400, 3, 8, 8)
    assert (StyleAugment(0.3)(images) != images).flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.07)
    assert StyleAugment(1).eval()(images) is images


@pytest.mark.parametrize("shape", [(12, 16, 3), (12, 16)])
def test_one_image_comes_back_in_its_own_form(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    augment = StyleAugment(1, "tone")
    array, pillow_image = augment(pixels, rows=12, cols=16), augment(Image.fromarray(pixels))
    assert (array.shape, array.dtype) == (shape, np.uint8) and (array != pixels).any()
    assert np.asarray(pillow_image).shape == shape and (np.asarray(pillow_image) != pixels).any()
    assert augment(torch.rand(3, 8, 8).bfloat16()).dtype == torch.bfloat16


def test_a_torchvision_pipeline_keeps_its_mask():
    image, mask = tv_tensors.Image(torch.randint(256, (3, 8, 8), dtype=torch.uint8)), tv_tensors.Mask(torch.ones(8, 8))
    apply_style, same = v2.Compose([StyleAugment(1, "tone"), v2.ToDtype(torch.float32, scale=True)])(image, mask)
    assert torch.equal(same, mask) and apply_style.shape == image.shape and apply_style.max() <= 1


def test_normalised_images_are_refused():
    with pytest.raises(InputError, match="before the normalisation"):
        StyleAugment()(torch.randn(2, 3, 8, 8))


def test_a_dict_and_a_batch_of_arrays_keep_their_form():
    arrays = np.random.default_rng(0).integers(0, 256, (4, 8, 9, 3), np.uint8)
    sample = StyleAugment(p=1)({"image": arrays, "label": 3})
    assert sample["label"] == 3 and sample["image"].shape == arrays.shape and (sample["image"] != arrays).any()


def test_deep_pillow_images_are_kept_or_refused_but_never_clipped():
    values = np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8)
    assert (np.asarray(StyleAugment(p=0)(Image.fromarray(values))) == values).all()
    with pytest.raises(InputError, match="bytes or floats"):
        StyleAugment()(Image.fromarray((values * 4095).astype(np.uint16)))
