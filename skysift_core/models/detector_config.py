"""The architecture and inference settings of a Faster R-CNN."""

from dataclasses import dataclass, field

MIN_SCORE = 0.05
"""The score below which a detector discards a detection."""
MAX_DETECTIONS = 2000
"""The maximum number of detections in one tile."""
DEFAULT_THRESHOLD = 0.5
"""The score at which a detection counts towards a budget, unless validation selects another."""


@dataclass(frozen=True)
class DetectorConfig:
    """The detector section of a manifest, stored by field name. Defaults match torchvision."""

    preset: str
    anchor_sizes: list[list[float]]
    """The anchor sizes of each pyramid level, in pixels after `zoom`.

    A level beyond the last backbone stage is computed by pooling.
    """
    aspect_ratios: list[float]
    margin: int
    """The pixels of context around a tile, so that an object on a seam is not truncated."""
    zoom: float = 1.0
    """The factor by which a tile is upsampled before the backbone."""
    first_stage: int = 0
    """The backbone stage of the finest pyramid level: 0 has stride 4, and 1 has stride 8."""
    channels: int = 256
    rpn_convolutions: int = 1
    head_convolutions: int = 0
    head_widths: list[int] = field(default_factory=lambda: [1024, 1024])
    roi_samples: int = 2
    """The number of sampling points along each axis of a RoIAlign bin."""
    imported: bool = True
    """Whether box regression is class-specific. In Skysift's presets it is class-agnostic."""
    dmal: bool = False
    """Whether the detector has D-MAL's labeledness head."""
    candidates_per_level: int = 1000
    proposals: int = 1000
    min_objectness: float = 0.0
    """The minimum score of a proposal. Above 0, the proposal count varies with tile content."""
