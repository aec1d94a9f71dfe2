import runpy
from pathlib import Path

import pytest

import advstyle
from advstyle import integrations
from advstyle.placement import attached_layers

EXAMPLES = Path(__file__).parent.parent / "examples"
REQUIRED_PACKAGES = {
    "plain_loop": "timm",
    "lightning_module": "lightning",
    "transformers_trainer": "transformers",
    "peft_lora": "peft",
    "monai_unet": "monai",
    "smp_segformer": "segmentation_models_pytorch",
}


@pytest.mark.filterwarnings("error:advstyle")
@pytest.mark.parametrize("name", REQUIRED_PACKAGES)
@pytest.mark.slow
def test_example_trains_sigma_and_detaches(name, tmp_path, monkeypatch, capsys):
    pytest.importorskip(REQUIRED_PACKAGES[name])
    sites = []

    def attach_and_record(model, **options):
        new_sites = integrations.attach(model, p=1, dsu_share=0, **options)  # every call updates `sigma`
        sites.extend(new_sites)
        return new_sites

    monkeypatch.setattr(advstyle, "attach", attach_and_record)
    monkeypatch.chdir(tmp_path)
    model = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")["model"]
    assert "channels" in capsys.readouterr().out
    assert sites and all(site.layer.sigma.any() for site in sites)
    assert attached_layers(model) == {}
