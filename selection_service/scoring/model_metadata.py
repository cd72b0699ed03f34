"""The metadata of a served model that selection and prediction need."""

from dataclasses import dataclass

from selection_service.ledger.settings import Settings
from selection_service.strategies.region.acquisition import add_derived_outputs
from skysift_core.errors import IncompatibleModelError, MissingModelOutputError
from skysift_core.models.detector_config import DEFAULT_THRESHOLD
from skysift_core.models.manifest import Manifest
from skysift_core.models.tensor_contract import TensorName


@dataclass(frozen=True)
class ModelMetadata:
    """One version of a model. Shapes omit the batch dimension, and -1 is a variable size."""

    name: str
    version: str
    """Empty if the server reports no versions."""
    dtype: str
    """The numpy name of the data type of IMAGE."""
    inputs: dict[str, list[int]]
    outputs: dict[str, list[int]]
    manifest: Manifest | None
    """None for an external model, which Skysift neither trained nor imported."""

    def __str__(self) -> str:
        return f"{self.name}:{self.version}" if self.version else self.name

    @property
    def is_detector(self) -> bool:
        """Whether the model outputs boxes."""
        return TensorName.BOXES in self.outputs

    @property
    def available_outputs(self) -> set[str]:
        """The names of the model's outputs, and of the scores that can be derived from them."""
        names = add_derived_outputs(self.outputs)
        if self.is_detector and names & {TensorName.ENTROPY, TensorName.DISAGREEMENT}:
            names.add(TensorName.UNCERTAINTY)
        return names

    @property
    def threshold(self) -> float:
        """The lowest score at which a prediction counts as an object."""
        return self.manifest.threshold if self.manifest else DEFAULT_THRESHOLD

    def get_margin(self, tile_size: int) -> int:
        """Return the context to read around a tile, in pixels. It fills a fixed input size."""
        if self.manifest and self.manifest.detector:
            return self.manifest.detector.margin
        fixed_sizes = [size for size in self.inputs[TensorName.IMAGE][1:] if size > 0]
        return (min(fixed_sizes) - tile_size) // 2 if fixed_sizes else tile_size // 8

    def require_compatible(self, settings: Settings) -> None:
        """Raise a `FailedPreconditionError` unless the model can score the workspace's tiles."""
        if self.manifest:
            self.manifest.require_compatible_imagery(
                str(self), settings.bands, settings.dtype, settings.scale, settings.gsd
            )
            return
        image_shape = self.inputs[TensorName.IMAGE]
        band_count, *input_sizes = image_shape
        tile_size = settings.tile_size
        is_too_small = any(0 < size < tile_size for size in input_sizes)
        if band_count not in (-1, settings.bands) or self.dtype != settings.dtype or is_too_small:
            raise IncompatibleModelError(
                f"model {self} takes IMAGE as {self.dtype} {image_shape}, but tiles are "
                f"{settings.dtype} {[settings.bands, tile_size, tile_size]}; "
                "change its input to match"
            )
        if self.is_detector and not self.outputs.keys() >= {TensorName.COUNT, TensorName.SCORES}:
            raise MissingModelOutputError(
                f"model {self} outputs BOXES, but not both COUNT and SCORES; add those outputs"
            )
