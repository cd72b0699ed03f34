"""The segmentation network. `runners.unet_runner` computes the same outputs faster."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from skysift_core.models.manifest import Manifest
from skysift_core.networks.backbone import Backbone
from skysift_core.networks.dropout import sample_masks

DECODER_CHANNELS = 128
OUTPUT_STRIDE = 4


class DecoderBlock(nn.Module):
    """Upsamples a map by 2, concatenates the encoder's map of that size, and convolves."""

    def __init__(self, deep_channels: int, skip_channels: int) -> None:
        super().__init__()
        self.deep_channels = deep_channels
        self.conv = nn.Conv2d(deep_channels + skip_channels, DECODER_CHANNELS, 3, 1, 1, bias=False)
        self.norm = nn.BatchNorm2d(DECODER_CHANNELS)

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        """Return features at the size of `skip`, which is twice that of `deep`."""
        concatenated = torch.cat([functional.interpolate(deep, scale_factor=2.0), skip], 1)
        return functional.relu(self.norm(self.conv(concatenated)), inplace=True)


class UNet(nn.Module):
    """Predicts one logit for each class and pixel. Channel dropout follows each decoder block."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        self.dropout = manifest.dropout
        self.encoder = Backbone(manifest.backbone, manifest.bands, manifest.stages)
        deepest_channels, *skip_channels = reversed(self.encoder.channels)
        self.decoder = nn.ModuleList(
            DecoderBlock(DECODER_CHANNELS if index else deepest_channels, channels)
            for index, channels in enumerate(skip_channels)
        )
        self.head = nn.Conv2d(DECODER_CHANNELS, len(manifest.classes), 1)

    def forward(self, images: Tensor, masks: Tensor | None = None) -> Tensor:
        """Return logits [N,classes,H,W]. `masks` [blocks,channels] selects one MC dropout pass."""
        return upsample_logits(self.head(self.compute_features(images, masks)))

    def compute_features(self, images: Tensor, masks: Tensor | None = None) -> Tensor:
        """Return the last decoder map [N,DECODER_CHANNELS,H/4,W/4]."""
        skips = self.encoder(images)
        features: Tensor = skips.pop()
        for index, block in enumerate(self.decoder):
            features = block(features, skips.pop())
            if masks is None:
                features = functional.dropout2d(features, self.dropout, self.training)
            else:
                features = features * masks[index, :, None, None]
        return features

    def sample_dropout_masks(self, pass_count: int, seed: int) -> Tensor:
        """Return scaled dropout masks [passes,blocks,channels], which all tiles share."""
        return sample_masks((pass_count, len(self.decoder), DECODER_CHANNELS), self.dropout, seed)


def upsample_logits(logits: Tensor) -> Tensor:
    """Return `logits` at the input's resolution, in float32."""
    return functional.interpolate(
        logits.float().contiguous(), scale_factor=float(OUTPUT_STRIDE), mode="bilinear"
    )
