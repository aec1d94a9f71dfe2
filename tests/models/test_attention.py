import timm
import torch

from advstyle.models.backbones import disable_fused_attention, get_attention_modules


def test_unfused_attention_matches_fused_and_is_restored():
    model, images = timm.create_model("test_vit", img_size=32).eval(), torch.randn(2, 3, 32, 32)
    modules = get_attention_modules(model)
    assert len(modules) == len(model.blocks)
    with disable_fused_attention(modules):
        plain = model(images)
        assert not any(module.fused_attn for module in modules)
    assert all(module.fused_attn for module in modules)
    torch.testing.assert_close(plain, model(images))
