"""The metadata of a model version, which the trainer writes and both services read."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Final, Literal, Self

from skysift_core.enums import Task
from skysift_core.errors import (
    AmbiguousModelError,
    CorruptModelError,
    IncompatibleModelError,
    InvalidModelNameError,
    NoTrainedModelError,
    UnsupportedFormatVersionError,
)
from skysift_core.models.detector_config import DetectorConfig

FORMAT_VERSION = 1
ENCODER_MODEL_NAME = "encoder"
"""The name of the built-in model, which embeds tiles before any model has been trained."""
ENCODER_TASK: Final = "embed"
"""The task of the built-in model. It is not a `Task`, because it cannot be trained."""

MODEL_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
REPOSITORY_EXTENSION = "skysift.repository="
"""The prefix of the ServerMetadata extension that gives the model repository's directory."""


@dataclass(frozen=True)
class Manifest:
    """A version's architecture, preprocessing and provenance, stored as JSON by field name."""

    task: Task | Literal["embed"]
    backbone: str
    stages: int
    dropout: float
    classes: list[str]
    bands: int
    dtype: str
    mean: list[float]
    std: list[float]
    tile_size: int
    scale: float
    threshold: float = 0.5
    """The pixel probability or the detection score at which a prediction counts as an object."""
    detector: DetectorConfig | None = None
    gsd: float = 0.0
    """The workspace's ground sample distance in metres per pixel, or 0 if it has none."""
    content_hash: str = ""
    """The SHA-256 of the weights file."""
    created: str = ""
    """The time of publication, in ISO 8601."""
    training: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        """Serialize the manifest together with its format version."""
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str, source: str) -> Self:
        """Parse the output of `to_json`. `source` describes the manifest in error messages."""
        try:
            fields = json.loads(text)
            format_version = fields.pop("format_version")
            if format_version != FORMAT_VERSION:
                raise UnsupportedFormatVersionError(
                    f"{source} has format version {format_version}, but this release reads "
                    f"version {FORMAT_VERSION}; upgrade Skysift"
                )
            if fields["task"] != ENCODER_TASK:
                fields["task"] = Task(fields["task"])
            if fields.get("detector"):
                fields["detector"] = DetectorConfig(**fields["detector"])
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CorruptModelError(
                f"{source} is corrupt ({error}); restore it or retrain"
            ) from None

    def require_task(self, model_name: str, task: Task) -> None:
        """Raise `InvalidArgumentError` unless the model was trained for `task`."""
        if task != self.task:
            raise InvalidModelNameError(
                f"model {model_name} has `task` {self.task}, not {task}; choose another `name`"
            )

    def require_compatible_imagery(
        self, model_reference: str, bands: int, dtype: str, scale: float, gsd: float
    ) -> None:
        """Raise `IncompatibleModelError` unless the model was trained on this kind of imagery."""
        if (bands, dtype, scale, gsd) != (self.bands, self.dtype, self.scale, self.gsd):
            raise IncompatibleModelError(
                f"model {model_reference} takes {self.bands} bands of {self.dtype} at "
                f"{_format_resolution(self.scale, self.gsd)}, but the workspace has {bands} bands "
                f"of {dtype} at {_format_resolution(scale, gsd)}; "
                "train a model for this workspace under another `name`"
            )


def _format_resolution(scale: float, gsd: float) -> str:
    return f"{gsd:g} m" if gsd else f"scale {scale:g}"


ENCODER_MANIFEST = Manifest(
    task=ENCODER_TASK,
    backbone="resnet18",
    stages=4,
    dropout=0.0,
    classes=[],
    bands=3,
    dtype="uint8",
    mean=[123.675, 116.28, 103.53],
    std=[58.395, 57.12, 57.375],
    tile_size=224,
    scale=1.0,
    content_hash="resnet18.a1_in1k",
)


def require_model_name(name: str) -> None:
    """Raise `InvalidArgumentError` unless `name` is valid for a trained model."""
    if name == ENCODER_MODEL_NAME or not MODEL_NAME_PATTERN.fullmatch(name):
        raise InvalidModelNameError(
            f"`name` is {name!r}; use up to 64 letters, digits, '.', '-' and '_', "
            f"and not the reserved name {ENCODER_MODEL_NAME!r}"
        )


def parse_model_reference(reference: str) -> tuple[str, int | None]:
    """Split NAME[:VERSION] into the name and the version, which is None if it is absent."""
    name, separator, version = reference.partition(":")
    has_valid_version = not separator or re.fullmatch(r"[0-9]{1,9}", version)
    if not (MODEL_NAME_PATTERN.fullmatch(name) and has_valid_version):
        raise InvalidModelNameError(
            f"model {reference!r} is not NAME or NAME:VERSION; "
            "use letters, digits, '.', '-' and '_' for the name, and an integer for the version"
        )
    return name, int(version) if separator else None


def get_sole_model_name(names: list[str]) -> str:
    """Return the only entry of `names`, which is the default model of a request."""
    if not names:
        raise NoTrainedModelError("there is no trained model; train one first")
    if len(names) > 1:
        raise AmbiguousModelError(
            f"there are several models ({', '.join(names)}); set `model` to one of them"
        )
    return names[0]
