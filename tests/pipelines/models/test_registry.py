import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError

from support.models import settled_model
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.files.onnx import export_onnx
from svface.pipelines.models.registry import NETWORKS
from svface.pipelines.models.settings import ModelSettings

# arcface_torch's tensors and parameters at dim 512, and one of its deepest keys.
PUBLISHED = {
    "r18": (187, 24_025_600, "layer4.0.downsample.1.running_var", (512,)),
    "r34": (331, 34_139_328, "layer3.5.prelu.weight", (256,)),
    "r50": (475, 43_590_848, "layer3.13.conv2.weight", (256, 256, 3, 3)),
    "r100": (925, 65_156_160, "layer2.12.bn3.bias", (128,)),
    "r200": (1807, 118_833_920, "fc.weight", (512, 25088)),
    "mbf": (333, 2_059_520, "layers.3.layers.0.layers.1.layers.0.weight", (128, 1, 3, 3)),
    "mbf_large": (606, 6_314_880, "features.layers.2.weight", (512, 512)),
    "vit_t": (150, 19_137_792, "blocks.11.attn.qkv.weight", (768, 256)),
    "vit_s": (150, 76_023_296, "pos_embed", (1, 144, 512)),
    "vit_b": (282, 113_833_472, "blocks.23.mlp.fc1.weight", (2048, 512)),
    "vit_l_dp005_mask_005": (282, 255_684_352, "feature.0.weight", (768, 144 * 768)),
    "vit_h": (546, 756_393_984, "mask_token", (1, 1, 1024)),
    # The same of AdaFace's and CVLface's networks.
    "ir18": (179, 24_020_352, "body.6.res_layer.2.weight", (512,)),
    "ir50": (467, 43_585_600, "body.22.res_layer.2.weight", (512,)),
    "ir101": (917, 65_150_912, "body.47.res_layer.2.weight", (512,)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_embeds_learns_and_exports(name, tmp_path, monkeypatch):
    if name == "vit_h":  # at its full depth this would take 15 GB
        monkeypatch.setitem(NETWORKS[name][2], "depth", 2)
    backbone, settings = settled_model(name, dim=24, side=40, dropout=0.1)
    embeddings = backbone(torch.randn(3, 3, 40, 40))
    assert embeddings.shape == (3, 24)
    (embeddings * torch.randn(3, 24)).sum().backward()
    for key, parameter in backbone.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), key
    assert next(backbone.parameters()).grad.any()
    backbone.zero_grad()
    assert export_onnx(backbone, settings, tmp_path / "model.onnx") < 1e-3
    (tmp_path / "model.onnx").unlink()


@pytest.mark.parametrize(
    ("name", "side", "parameters"),
    [("attention56", 112, 81_138_880), ("attention56", 120, 96_867_520), ("attention_irse", 120, 64_774_848)],
)
def test_the_papers_networks_have_their_size(name, side, parameters):
    """FaceX-Zoo's Attention-56 has as many, less the shortcuts that it never runs."""
    with torch.device("meta"):
        backbone = build_backbone(ModelSettings(name=name, side=side))
        assert backbone(torch.empty(2, 3, side, side)).shape == (2, 512)
    assert sum(parameter.numel() for parameter in backbone.parameters()) == parameters


@pytest.mark.quick
@pytest.mark.parametrize("side", [112, 120])
@pytest.mark.parametrize("name", ["r18", "mbf", "vit_t", "medium", "small", "tiny"])
def test_each_family_works_at_the_usual_sides(name, side):
    backbone = build_backbone(ModelSettings(name=name, dim=8, side=side)).eval()
    assert backbone(torch.zeros(1, 3, side, side)).shape == (1, 8)


@pytest.mark.parametrize("name", PUBLISHED)
def test_weights_have_the_published_layout(name):
    tensors, parameters, key, shape = PUBLISHED[name]
    with torch.device("meta"):
        backbone = build_backbone(ModelSettings(name=name))
    assert len(backbone.state_dict()) == tensors
    assert sum(parameter.numel() for parameter in backbone.parameters()) == parameters
    assert backbone.state_dict()[key].shape == shape


@pytest.mark.parametrize(
    ("typed", "meant"), [("resnet50", "r50"), ("R100", "r100"), ("mbf-large", "mbf_large")]
)
def test_a_mistyped_name_gets_the_nearest(typed, meant):
    with pytest.raises(ValidationError, match=rf"Did you mean {meant}\?"):
        ModelSettings(name=typed)


def test_settings_are_checked_without_torch():
    code = "import sys, svface.pipelines.models.settings; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
