"""diffusers' denoisers, each with the scheduler's noising inside the step."""

import diffusers
import torch
from torch.nn import functional

from tests.zoo.specimen import BATCH, Specimen


class Denoiser(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.scheduler = network, diffusers.DDPMScheduler()

    def forward(self, images, noise, times, **conditions):
        noisy = self.scheduler.add_noise(images, noise, times)
        return functional.mse_loss(self.network(noisy, timestep=times, **conditions).sample, noise)


def _specimen(build, conditions=dict):
    def batch(_):
        images, noise = torch.randn(2, BATCH, 4, 8, 8)
        return {"images": images, "noise": noise, "times": torch.randint(1000, (BATCH,)), **conditions()}

    return Specimen(lambda: Denoiser(build()), batch, lambda model, batch: model(**batch))


_SHAPE = {"sample_size": 8, "in_channels": 4, "out_channels": 4}
_UNET = _SHAPE | {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}


def _unet():
    return diffusers.UNet2DModel(
        **_UNET,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def _conditional_unet():
    return diffusers.UNet2DConditionModel(
        **_UNET,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
    )


def _dit():
    model = diffusers.DiTTransformer2DModel(
        **_SHAPE, num_layers=2, num_attention_heads=2, attention_head_dim=8
    )
    for module in model.modules():
        if hasattr(module, "dropout_prob"):  # Of the class labels, which the config cannot turn off.
            module.dropout_prob = 0
    return model


MODELS = {
    "unet": _specimen(_unet),
    "unet-conditional": _specimen(
        _conditional_unet, lambda: {"encoder_hidden_states": torch.randn(BATCH, 6, 16)}
    ),
    "dit": _specimen(_dit, lambda: {"class_labels": torch.randint(10, (BATCH,))}),
}
