"""Loading of a torchvision Faster R-CNN's state dict into Skysift's network."""

import argparse
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights

from skysift_core.errors import InvalidPathError, LimitExceededError, MalformedFileError
from skysift_core.networks.boxes import ROI_SIZE
from skysift_core.networks.faster_rcnn import FasterRCNN

FIRST_LAYER_KEY = "backbone.body.conv1.weight"

_MAX_FILE_BYTES = 4 << 30
_MAX_DETAIL_LENGTH = 200
_BATCH_NORM_EPSILON = 1e-5
# Keyed by the number of blocks in the third stage, and by whether they are bottleneck blocks.
_RESNET_NAMES = {
    (2, False): "resnet18",
    (6, False): "resnet34",
    (6, True): "resnet50",
    (23, True): "resnet101",
}
# The exceptions that `torch.load` raises for a corrupt or unsafe file.
_LOAD_ERRORS = (
    pickle.UnpicklingError,
    SafetensorError,
    RuntimeError,
    EOFError,
    ValueError,
    OSError,
    LookupError,
)

type Weights = dict[str, Tensor]


class TorchvisionStateDict:
    """The weights in the file at `path`, loaded without running any code from the file.

    As training scripts save it, the state dict may be a value of a checkpoint dictionary, and its
    keys may have a prefix.

    Raises:
        InvalidPathError: `path` is not a file.
        LimitExceededError: The file is larger than 4 GiB.
        MalformedFileError: The file does not contain exactly one model, with finite weights.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        content = _load_file(path)
        candidates = [content, *content.values()] if isinstance(content, dict) else []
        models = [
            (candidate, key.removesuffix(FIRST_LAYER_KEY))
            for candidate in candidates
            if isinstance(candidate, dict)
            for key in candidate
            if isinstance(key, str) and key.endswith(FIRST_LAYER_KEY)
        ]
        if not models:
            raise self.build_error(f"it has no {FIRST_LAYER_KEY}")
        if len(models) > 1:
            raise MalformedFileError(
                f"{path} contains {len(models)} models; save only the one to import"
            )
        [(state_dict, prefix)] = models
        self._weights: Weights = {
            key.removeprefix(prefix): value.float()
            for key, value in state_dict.items()
            if isinstance(value, Tensor) and str(key).startswith(prefix)
        }
        for key, tensor in self._weights.items():
            if not tensor.isfinite().all():
                raise MalformedFileError(
                    f"{path} has NaN or infinity in {key}; use another checkpoint"
                )

    @property
    def backbone(self) -> str:
        """The name of the ResNet, inferred from its layers."""
        block_count = self.count_keys(r"backbone\.body\.layer3\.\d+\.conv1\.weight")
        has_bottlenecks = "backbone.body.layer1.0.conv3.weight" in self._weights
        if (block_count, has_bottlenecks) not in _RESNET_NAMES:
            raise self.build_error(f"its backbone is none of {', '.join(_RESNET_NAMES.values())}")
        return _RESNET_NAMES[block_count, has_bottlenecks]

    @property
    def head_layer_names(self) -> list[str]:
        """The names of the box head's linear layers, in order."""
        return sorted(
            key.removesuffix(".weight")
            for key, tensor in self._weights.items()
            if key.startswith("roi_heads.box_head.") and tensor.ndim == 2
        )

    def build_error(self, reason: str) -> MalformedFileError:
        """Return the error for a file whose architecture is unsupported because of `reason`."""
        return MalformedFileError(
            f"{self._path} is not the state dict of a torchvision Faster R-CNN with a ResNet FPN "
            f"({reason}); serve other models through KServe v2"
        )

    def get_size(self, key: str, axis: int = 0) -> int:
        """Return the length of the tensor `key` along `axis`. Raise if there is no such axis."""
        if key not in self._weights or self._weights[key].ndim <= axis:
            raise self.build_error(f"it has no {key}")
        return self._weights[key].shape[axis]

    def count_keys(self, pattern: str) -> int:
        """Return the number of keys that fully match the regular expression `pattern`."""
        return sum(1 for key in self._weights if re.fullmatch(pattern, key))

    def load_weights_into(self, network: FasterRCNN) -> None:
        """Copy the weights into `network`. Raise `MalformedFileError` if a layer does not match."""
        try:
            network.encoder.load_resnet(self._get_weights("backbone.body."))
            network.fpn.load_state_dict(_fold_batch_norms(self._get_weights("backbone.fpn.")))
            network.rpn.head.load_state_dict(self._get_weights("rpn.head."))
            predictor = "roi_heads.box_predictor"
            network.classifier.load_state_dict(self._get_weights(f"{predictor}.cls_score."))
            network.regressor.load_state_dict(self._get_weights(f"{predictor}.bbox_pred."))
            self._load_box_head(network)
        except (RuntimeError, KeyError) as error:
            detail = " ".join(str(error).split())[:_MAX_DETAIL_LENGTH]
            raise self.build_error(f"a layer is missing or has another shape: {detail}") from None

    def _load_box_head(self, network: FasterRCNN) -> None:
        for index, convolution in enumerate(network.head.convolutions):
            block = _fold_batch_norms(self._get_weights(f"roi_heads.box_head.{index}."))
            convolution.load_state_dict(
                {key.removeprefix("0."): tensor for key, tensor in block.items()}
            )
        for index, layer_name in enumerate(self.head_layer_names):
            layer = self._get_weights(f"{layer_name}.")
            if index == 0:  # torchvision flattens RoIs channels first, and Skysift channels last.
                weight = layer["weight"].unflatten(1, (network.config.channels, ROI_SIZE**2))
                layer["weight"] = weight.transpose(1, 2).flatten(1)
            network.head.layers[index].load_state_dict(layer)

    def _get_weights(self, prefix: str) -> Weights:
        """Return the tensors whose keys start with `prefix`, with the prefix removed."""
        return {
            key.removeprefix(prefix): tensor
            for key, tensor in self._weights.items()
            if key.startswith(prefix)
        }


def _load_file(path: Path) -> Any:
    if not path.is_file():
        raise InvalidPathError(f"{path} is not a file; give the path of a saved state dict")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise LimitExceededError(
            f"{path} is larger than {_MAX_FILE_BYTES >> 30} GiB; save only the model's state dict"
        )
    try:
        # torchvision's training script saves its command-line arguments with the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except _LOAD_ERRORS:
        raise MalformedFileError(
            f"{path} is corrupt, or contains more than weights and could run code when loaded; "
            "save it with torch.save(model.state_dict(), FILE)"
        ) from None


def _fold_batch_norms(weights: Weights) -> Weights:
    """Fold each batch normalisation `X.1` of a v2 model into its convolution `X.0`."""
    suffix = "1.running_var"
    for block in [key.removesuffix(suffix) for key in weights if key.endswith(suffix)]:
        convolution, norm = f"{block}0.", f"{block}1."
        weight, bias = fuse_conv_bn_weights(
            conv_w=weights[f"{convolution}weight"],
            conv_b=weights.get(f"{convolution}bias"),
            bn_rm=weights[f"{norm}running_mean"],
            bn_rv=weights[f"{norm}running_var"],
            bn_eps=_BATCH_NORM_EPSILON,
            bn_w=weights[f"{norm}weight"],
            bn_b=weights[f"{norm}bias"],
        )
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith(norm)}
        weights |= {f"{convolution}weight": weight, f"{convolution}bias": bias}
    return weights
