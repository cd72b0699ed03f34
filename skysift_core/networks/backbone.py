"""Pretrained ResNet encoders for any band count."""

from itertools import pairwise

import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn

from skysift_core.errors import PretrainedWeightsUnavailableError
from skysift_core.runtime import environment

_BASIC_CHANNELS = (64, 128, 256, 512)
_BOTTLENECK_CHANNELS = (256, 512, 1024, 2048)
_STAGE_CHANNELS = {
    "resnet18": _BASIC_CHANNELS,
    "resnet34": _BASIC_CHANNELS,
    "resnet50": _BOTTLENECK_CHANNELS,
    "resnet101": _BOTTLENECK_CHANNELS,
}
_HUB_FILE_NAME = "model.safetensors"


class Backbone(nn.Module):
    """The first `stage_count` stages of the torchvision ResNet called `name`."""

    def __init__(self, name: str, band_count: int, stage_count: int) -> None:
        super().__init__()
        resnet = torchvision.models.get_model(name)
        self.name = name
        self.channels = _STAGE_CHANNELS[name][:stage_count]
        self.conv1 = nn.Conv2d(band_count, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = resnet.bn1
        self.layers = nn.ModuleList(
            getattr(resnet, f"layer{index + 1}") for index in range(stage_count)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each stage's feature map for `images` [N,C,H,W], at strides 4, 8, 16 and 32."""
        features = nn.functional.max_pool2d(self.bn1(self.conv1(images)), 3, 2, 1).relu_()
        feature_maps = []
        for layer in self.layers:
            features = layer(features)
            feature_maps.append(features)
        return feature_maps

    def load_pretrained(self) -> None:
        """Load the ImageNet weights, and adapt the first convolution to the band count."""
        weights = _load_imagenet_weights(self.name)
        band_count = self.conv1.in_channels
        if band_count != 3:
            # With these weights, equal bands give the response of the same grey image in RGB.
            grey_weight = weights["conv1.weight"].sum(1, keepdim=True)
            weights["conv1.weight"] = grey_weight.repeat(1, band_count, 1, 1) / band_count
        self.load_resnet(weights)

    def load_resnet(self, weights: dict[str, Tensor]) -> None:
        """Load `weights` that have torchvision's ResNet keys, ignoring those of unused stages."""
        renamed = {
            f"layers.{int(key[5]) - 1}{key[6:]}" if key.startswith("layer") else key: value
            for key, value in weights.items()
        }
        counters = {key: torch.tensor(0) for key in self.state_dict() if "num_batches" in key}
        available = counters | renamed
        self.load_state_dict({key: available[key] for key in self.state_dict()})


def _load_imagenet_weights(name: str) -> dict[str, Tensor]:
    repository = f"timm/{name}.a1_in1k"
    if directory := environment.get_encoder_directory():
        path = directory / f"{name}.safetensors"
        if not path.is_file():
            raise PretrainedWeightsUnavailableError(
                f"{path} is missing; put the weights of {repository} there"
            )
        return load_file(path)
    # Imported here because a host that only runs trained models does not need the hub client.
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # hf_hub_download would send a request to revalidate a file that is already cached.
    if isinstance(cached_path := try_to_load_from_cache(repository, _HUB_FILE_NAME), str):
        return load_file(cached_path)
    try:
        return load_file(hf_hub_download(repository, _HUB_FILE_NAME))
    except OSError as error:
        raise PretrainedWeightsUnavailableError(
            f"the pretrained weights {repository} could not be downloaded from huggingface.co "
            f"({type(error).__name__}); connect once, or set SKYSIFT_ENCODERS to their directory"
        ) from None


def fold_batch_norm(module: nn.Module) -> None:
    """Fold each batch-norm in `module` into the convolution declared before it, in place."""
    children = list(module.named_children())
    for (conv_name, conv), (norm_name, norm) in pairwise(children):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            setattr(module, conv_name, torch.nn.utils.fuse_conv_bn_eval(conv, norm))
            setattr(module, norm_name, nn.Identity())
    for child in module.children():
        fold_batch_norm(child)
