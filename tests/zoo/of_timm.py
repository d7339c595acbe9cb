"""A member of each of timm's popular families, with fewer and narrower blocks where it takes such options."""

from functools import partial

import timm
import torch
from timm import models
from torch.nn import functional

from tests.zoo.specimen import BATCH, Specimen

CLASSES = 5


def _batch(pixels, model):
    return torch.randn(BATCH, 3, pixels, pixels), torch.randint(CLASSES, (BATCH,))


def _loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)


def _build(name, **options):
    """A class stands for a family whose named members cannot be made smaller."""
    make = partial(timm.create_model, name) if isinstance(name, str) else name
    return make(num_classes=CLASSES, drop_rate=0.0, **options)


def _model(name, pixels=64, **options):
    return Specimen(partial(_build, name, **options), partial(_batch, pixels), _loss)


def _sized(name, pixels=32, **options):
    return _model(name, pixels, img_size=pixels, **options)


_ONE_EACH = (1, 1, 1, 1)
_WIDTHS = (16, 32, 32, 64)
_PLAIN = {"patch_size": 8, "embed_dim": 32, "depth": 2}
_HEADED = _PLAIN | {"num_heads": 2}
_WINDOWS = {"embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}

MODELS = {
    "resnet": _model("resnet18", layers=_ONE_EACH, channels=_WIDTHS),
    "seresnext": _model("seresnext26d_32x4d", layers=_ONE_EACH, channels=_WIDTHS),
    "resnetv2": _model(models.ResNetV2, layers=_ONE_EACH, channels=(128,) * 4),
    "res2net": _model("res2net50_26w_4s", layers=(2, 1, 1, 1), channels=_WIDTHS),
    "resnest": _model("resnest14d", channels=_WIDTHS),
    "densenet": _model("densenet121", growth_rate=8, block_config=(2, 2)),
    "vgg": _model("vgg11", 32, mlp_ratio=0.01),
    "regnet": _model("regnety_002"),
    "efficientnet": _model("test_efficientnet"),
    "tf_efficientnet": _model("tf_efficientnetv2_b0", channel_multiplier=0.25, depth_multiplier=0.1),
    "mobilenetv3": _model("mobilenetv3_small_050"),
    "mobilenetv4": _model("mobilenetv4_conv_small_035"),
    "ghostnet": _model("ghostnet_050"),
    "nfnet": _model("test_nfnet"),
    "byobnet": _model("test_byobnet"),
    "convnext": _model("convnext_atto", depths=_ONE_EACH, dims=_WIDTHS),
    "convnextv2": _model("convnextv2_atto", depths=_ONE_EACH, dims=_WIDTHS),
    "convmixer": _model(models.ConvMixer, 28, dim=16, depth=2),
    "inception_next": _model("inception_next_atto", depths=_ONE_EACH, dims=_WIDTHS),
    "edgenext": _model("edgenext_xx_small", depths=(1, 2, 1, 1), dims=_WIDTHS),
    "focalnet": _model(models.FocalNet, depths=(1, 1), embed_dim=16, drop_path_rate=0.0),
    "mambaout": _model("test_mambaout"),
    "poolformer": _model(models.MetaFormer, depths=_ONE_EACH, dims=_WIDTHS),
    "mlp_mixer": _sized(models.MlpMixer, patch_size=8, embed_dim=32, num_blocks=2),
    "vit": _sized("vit_tiny_patch16_224", **_HEADED),
    "deit": _sized("deit_tiny_distilled_patch16_224", **_HEADED),
    "beit": _sized("beit_base_patch16_224", **_HEADED),
    "eva": _sized("eva02_tiny_patch14_224", **_HEADED),
    "cait": _sized("cait_xxs24_224", **_HEADED),
    "xcit": _sized("xcit_nano_12_p8_224", **_HEADED),
    "swin": _sized("swin_tiny_patch4_window7_224", **_WINDOWS, drop_path_rate=0.0),
    "swinv2": _sized("swinv2_tiny_window8_256", **_WINDOWS, drop_path_rate=0.0),
    "pvt_v2": _model("pvt_v2_b0", depths=_ONE_EACH, embed_dims=(16, 16, 40, 32)),
    "maxvit": _sized("maxvit_pico_rw_256", 64, depths=_ONE_EACH, embed_dim=(32, 32, 32, 32)),
    "mobilevit": _model("mobilevit_xxs"),
    "levit": _sized("levit_128s", 64, embed_dim=(32, 48, 64), depth=(1, 1, 1)),
    "hiera": _model("hiera_tiny_224", img_size=(64, 64), embed_dim=16, stages=_ONE_EACH, drop_path_rate=0.0),
}
