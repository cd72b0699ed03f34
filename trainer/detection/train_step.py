"""One optimizer step of a Faster R-CNN in mixed precision."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from skysift_core.models.manifest import Manifest
from skysift_core.networks.device import Device
from skysift_core.networks.faster_rcnn import FasterRCNN
from skysift_core.networks.rpn import generate_proposals
from trainer.detection.assignment import DetectionTargets
from trainer.detection.batch import DetectionBatch
from trainer.detection.dmal import compute_labeledness_loss, compute_minimax_entropy_loss
from trainer.detection.losses import compute_head_loss, compute_rpn_loss, sample_rois
from trainer.engine.loop import MixedPrecision, jitter_color

_PIXELS_PER_PROPOSAL = 256
_ROIS_PER_UNLABELLED_CROP = 32
_MAX_GRADIENT_NORM = 10.0


class DetectionTrainStep:
    """Trains a Faster R-CNN one batch at a time.

    For 8-bit RGB input, the encoder's stem and first stage are frozen, as in Laielli et al.

    Args:
        network: The detector. The constructor moves it to `device` and sets its training mode.
        manifest: The detector's manifest, which defines the input normalisation.
        review_group_ids: The review group of each class, [classes].
        device: The device to train on.
    """

    def __init__(
        self, network: FasterRCNN, manifest: Manifest, review_group_ids: Tensor, device: Device
    ) -> None:
        self.network = network.to(device.torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._manifest = manifest
        self._device = device
        self._review_group_ids = review_group_ids.to(device.torch_device)
        self._precision = MixedPrecision(device)
        encoder = network.encoder
        network.train()
        if network.config.imported:  # torchvision trains these with frozen batch normalisation.
            encoder.eval()
        # Any other input differs from the pretraining data, so its first layers must train too.
        if (manifest.bands, manifest.dtype) == (3, "uint8"):
            for layer in (encoder.conv1, encoder.bn1, encoder.layers[0]):
                layer.requires_grad_(False).eval()

    def run(
        self,
        batch: DetectionBatch,
        optimizer: torch.optim.Optimizer,
        *,
        labelled_count: int,
        input_size: int,
        use_color_jitter: bool,
    ) -> None:
        """Run one optimizer step on `batch`.

        Args:
            batch: The labelled crops, followed by any unlabelled crops for D-MAL.
            optimizer: The optimizer of the network's parameters.
            labelled_count: The number of labelled crops.
            input_size: The size in pixels to which the crops are resized.
            use_color_jitter: Whether to randomise contrast, brightness and tint.
        """
        pixels, valid = self._device.normalise_images(self._manifest, batch.pixels, batch.valid)
        scale_factor = input_size / pixels.shape[2]
        if use_color_jitter:
            pixels = jitter_color(pixels) * valid
        pixels = functional.interpolate(pixels, (input_size, input_size), mode="bilinear")
        labels, unreviewed = batch.labels[:labelled_count], batch.unreviewed[:labelled_count]
        targets = DetectionTargets(labels, unreviewed, scale_factor, self._device)
        loss = self.compute_loss(pixels, targets)
        self._precision.step_optimizer(loss, optimizer, _MAX_GRADIENT_NORM)

    def compute_loss(self, pixels: Tensor, targets: DetectionTargets) -> Tensor:
        """Return the total loss of normalised `pixels` [N, bands, H, W].

        The crops after the first `len(targets)` are unlabelled, and add the D-MAL losses.
        """
        network = self.network
        image_size = pixels.shape[2:]
        labelled_count = len(targets)
        has_unlabelled = len(pixels) > labelled_count
        with self._precision.autocast():
            pyramid = network.compute_pyramid(pixels)
            rpn_output = network.rpn(pyramid, image_size)
        labelled_output = rpn_output._replace(
            objectness=rpn_output.objectness[:labelled_count],
            offsets=rpn_output.offsets[:labelled_count],
        )
        loss, is_supervised = compute_rpn_loss(labelled_output, targets)

        # Proposals in unreviewed areas would only displace those that can be supervised.
        objectness = rpn_output.objectness.detach().clone()
        objectness[:labelled_count].masked_fill_(~is_supervised, -math.inf)
        max_proposals = image_size.numel() // _PIXELS_PER_PROPOSAL
        proposals, is_present = generate_proposals(
            rpn_output._replace(objectness=objectness), image_size, max_proposals, max_proposals
        )
        padded_proposals = proposals.where(is_present[..., None], 0)
        rois = sample_rois(padded_proposals[:labelled_count], targets)
        boxes, crop_indices = rois.boxes, rois.crop_indices
        if has_unlabelled:
            rows, columns = is_present[labelled_count:, :_ROIS_PER_UNLABELLED_CROP].nonzero().T
            unlabelled_indices = labelled_count + rows
            boxes = torch.cat([boxes, proposals[unlabelled_indices, columns]])
            crop_indices = torch.cat([crop_indices, unlabelled_indices])

        with self._precision.autocast():
            features = network.head(network.compute_hidden_features(pyramid, boxes, crop_indices))
        labelled_features, unlabelled_features = features.tensor_split([len(rois.boxes)])
        loss = loss + compute_head_loss(network, labelled_features, rois, self._review_group_ids)
        if has_unlabelled:
            loss = loss + compute_minimax_entropy_loss(network, unlabelled_features)
            object_features = labelled_features[rois.class_ids > 0]
            loss = loss + compute_labeledness_loss(network, object_features, unlabelled_features)
        return loss
