import pytest
import torch

from advstyle import InputError
from advstyle.augment import AUGMENTS
from advstyle.augment.geometry import erase_rectangle
from advstyle.models.backbones import Normalize
from advstyle.models.preprocessing import IMAGENET_MEAN, Preprocessing
from advstyle.objectives.dropblock import DropBlockHook
from advstyle.tasks.segmentation.augment import GEOMETRIC, make_paired_augment


def test_random_erasing_fills_one_rectangle_in_half_of_images():
    output = erase_rectangle(torch.zeros(400, 3, 64, 32))
    painted = output[:, 0] > 0
    area = painted.sum((1, 2))
    assert area.equal(painted.any(1).sum(1) * painted.any(2).sum(1)) and 160 < area.count_nonzero() < 240
    assert 0.015 < area[area > 0].min() / 2048 < 0.04 and 0.35 < area.max() / 2048 < 0.42
    assert Normalize(Preprocessing((64, 32)))(output).amax((0, 2, 3)).tolist() == pytest.approx(IMAGENET_MEAN, abs=1e-5)


@pytest.mark.parametrize("name", GEOMETRIC)
def test_mask_augment_matches_image_without_blending(name):
    masks = (torch.rand(16, 4, 6) < 0.5).byte().repeat_interleave(8, 1).repeat_interleave(8, 2) * 255
    images, moved = make_paired_augment(name)((masks / 255)[:, None].expand(-1, 3, -1, -1), masks)
    assert moved.dtype == torch.uint8 and moved.unique().tolist() == [0, 255]
    assert (images[:, 0].round() * 255 == moved).float().mean() > 0.99 and moved.equal(masks) == (name == "none")


def test_mask_augment_rejects_unsupported_name():
    with pytest.raises(InputError, match="augment for segmentation"):
        make_paired_augment("crop-jitter")


@pytest.mark.parametrize(("share", "dropped"), [(0, 0), (0.5, 0.044), (2, 0.088)])
def test_dropblock_ramps_up_and_shares_mask_across_channels(share, dropped):
    hook, stage, maps = DropBlockHook(0.1, 7), torch.nn.Identity(), torch.ones(600, 2, 48, 48)
    hook.probability.fill_(share)
    output = hook(stage, None, maps)
    assert output[:, 0].equal(output[:, 1]) and hook(stage.eval(), None, maps) is maps
    assert ((output == 0).float().mean().item(), output.mean().item()) == pytest.approx((dropped, 1), abs=0.01)


@pytest.mark.parametrize("name", ["reid-camera", "flip-style"])
def test_style_augment_keeps_range_and_input(name):
    images = torch.rand(7, 3, 32, 16)
    before, output = images.clone(), AUGMENTS[name](images)
    assert output.shape == images.shape and 0 <= output.min() <= output.max() <= 1 and torch.equal(images, before)
    assert any(not (torch.allclose(a, b) or torch.allclose(a, b.flip(2))) for a, b in zip(output, images, strict=True))
