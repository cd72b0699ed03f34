"""The modules of the detection network. The runner and the trainer each call them in sequence."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

from skysift_core.models.detector_config import DetectorConfig
from skysift_core.models.manifest import Manifest
from skysift_core.networks.backbone import Backbone
from skysift_core.networks.boxes import ROI_SIZE, roi_align
from skysift_core.networks.dropout import sample_masks
from skysift_core.networks.rpn import ProposalNetwork

_COSINE_TEMPERATURE = 0.05
_LABELEDNESS_WIDTH = 128


class CosineClassifier(nn.Linear):
    """D-MAL's classifier, in which each weight row is a class prototype."""

    def __init__(self, feature_width: int, class_count: int) -> None:
        super().__init__(feature_width, class_count, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Return logits [rois,classes]: the cosine similarities, divided by a temperature."""
        similarities = functional.normalize(features) @ functional.normalize(self.weight).T
        return similarities / _COSINE_TEMPERATURE


class BoxHead(nn.Module):
    """Turns pooled features into RoI features. Dropout follows each linear layer."""

    def __init__(self, config: DetectorConfig, dropout: float) -> None:
        super().__init__()
        channels = config.channels
        self.dropout = dropout
        self.convolutions = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=1) for _ in range(config.head_convolutions)
        )
        self._widths = config.head_widths
        self.layers = nn.ModuleList(
            nn.Linear(*widths) for widths in pairwise([ROI_SIZE**2 * channels, *self._widths])
        )

    def compute_hidden_features(self, pooled: Tensor) -> Tensor:
        """Apply the layers before the first dropout to `pooled` [rois,7,7,channels]."""
        for convolution in self.convolutions:
            pooled = convolution(pooled.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1)
        return functional.relu(self.layers[0](pooled.flatten(1)), inplace=True)

    def forward(self, hidden: Tensor, masks: Tensor | None = None) -> Tensor:
        """Return float32 RoI features [rois,width] from the output of `compute_hidden_features`.

        `masks` [layers,width] selects one MC dropout pass.
        """
        for index, layer in enumerate(self.layers):
            if index:
                hidden = layer(hidden).relu_()
            if masks is None:
                hidden = functional.dropout(hidden, self.dropout, self.training)
            else:
                hidden = (hidden * masks[index, : self._widths[index]]).to(hidden.dtype)
        return hidden.float()

    def sample_dropout_masks(self, pass_count: int, seed: int) -> Tensor:
        """Return scaled dropout masks [passes,layers,width], which all boxes share."""
        return sample_masks((pass_count, len(self._widths), max(self._widths)), self.dropout, seed)


class FasterRCNN(nn.Module):
    """A Faster R-CNN. Class id 0 is the background, and id n is the manifest's nth class."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        assert manifest.detector
        config = self.config = manifest.detector
        self.encoder = Backbone(manifest.backbone, manifest.bands, manifest.stages)
        stage_channels = list(self.encoder.channels[config.first_stage :])
        self.level_count = len(stage_channels)
        """The number of pyramid levels that RoIs are pooled from."""
        self.first_stride = 4 << config.first_stage
        has_extra_level = len(config.anchor_sizes) > self.level_count
        self.fpn = FeaturePyramidNetwork(
            stage_channels, config.channels, LastLevelMaxPool() if has_extra_level else None
        )
        self.rpn = ProposalNetwork(config)
        self.head = BoxHead(config, manifest.dropout)
        width = config.head_widths[-1]
        class_count = 1 + len(manifest.classes)
        self.classifier = (CosineClassifier if config.dmal else nn.Linear)(width, class_count)
        self.regressor = nn.Linear(width, 4 * class_count if config.imported else 4)
        if config.dmal:
            self.labeledness = nn.Sequential(
                nn.Linear(width, _LABELEDNESS_WIDTH), nn.ReLU(), nn.Linear(_LABELEDNESS_WIDTH, 1)
            )

    def compute_pyramid(self, pixels: Tensor) -> list[Tensor]:
        """Return the feature pyramid of normalised `pixels` [N,C,H,W], finest level first."""
        stages = self.encoder(pixels)[self.config.first_stage :]
        return list(self.fpn({str(index): stage for index, stage in enumerate(stages)}).values())

    def compute_hidden_features(
        self, pyramid: list[Tensor], rois: Tensor, image_indices: Tensor
    ) -> Tensor:
        """Pool `rois` [n,4] of the images at `image_indices` [n], and apply the first layers."""
        levels = pyramid[: self.level_count]
        pooled = roi_align(levels, self.first_stride, rois, image_indices, self.config.roi_samples)
        return self.head.compute_hidden_features(pooled)

    def predict_box_offsets(self, features: Tensor, class_ids: Tensor) -> Tensor:
        """Return the regression offsets [n,4] of each RoI for its entry in `class_ids` [n]."""
        offsets: Tensor = self.regressor(features)
        if self.config.imported:
            offsets_by_class = offsets.unflatten(1, (-1, 4))
            offsets = offsets_by_class.take_along_dim(class_ids[:, None, None], 1)[:, 0]
        return offsets

    def predict_labeledness(self, features: Tensor) -> Tensor:
        """Return the logits [n] that RoI `features` come from the labelled distribution."""
        # Scaled back to unit variance, which the initial weights of the layers assume.
        scaled = functional.normalize(features) * features.shape[1] ** 0.5
        logits: Tensor = self.labeledness(scaled)
        return logits[:, 0]


def compute_entropy(probabilities: Tensor) -> Tensor:
    """Return the entropy over the last axis of `probabilities`, in nats."""
    return -torch.sum(probabilities * probabilities.clamp(min=1e-30).log(), -1)
