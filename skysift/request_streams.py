"""Large requests, split into the messages of a client stream.

gRPC hides an exception that a request iterator raises, so the arguments are either validated before
the stream starts, or the exception is stored and raised after the call.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from selection_service.kernels.validation import validate_features, validate_labelled_features
from skysift_core.errors import InvalidTensorError, MalformedRequestError
from skysift_core.rpc.messages import CHUNK_BYTES, DETECTION_FIELDS, build_message, chunk_messages
from skysift_core.v1 import selection_pb2 as pb

_PATHS_PER_MESSAGE = 500
_REQUIRED_IMAGE_KEYS = frozenset({"width", "height", "boxes"})
_ALLOWED_IMAGE_KEYS = _REQUIRED_IMAGE_KEYS | {"name", *DETECTION_FIELDS}


def build_path_messages(field_name: str, paths: Sequence[str]) -> list[pb.AddScenesRequest]:
    """Return the messages that carry `paths` in the repeated field `field_name`."""
    return [
        build_message(pb.AddScenesRequest, **{field_name: chunk})
        for chunk in batched(paths, _PATHS_PER_MESSAGE, strict=False)
    ]


def build_review_messages(statuses: Mapping[str, str]) -> Iterator[pb.SubmitLabelsRequest]:
    """Return the messages that carry `statuses`, a `PickStatus` value per pick id."""
    reviews = (
        pb.Review(pick=pick_id, status=f"PICK_STATUS_{status.upper()}")
        for pick_id, status in statuses.items()
    )
    return (pb.SubmitLabelsRequest(reviews=chunk) for chunk in chunk_messages(reviews))


def build_feature_messages(
    header: pb.SelectFromFeaturesRequest,
    embeddings: ArrayLike | None,
    uncertainties: ArrayLike | None,
    labelled_embeddings: ArrayLike | None,
) -> Iterator[pb.SelectFromFeaturesRequest]:
    """Validate the arrays, and return `header` followed by the messages that carry them.

    Args:
        header: The first message, with the options. Its `dimension` is set here.
        embeddings: [row_count, dimension].
        uncertainties: [row_count].
        labelled_embeddings: [labelled_count, dimension]. Ignored without `embeddings`.
    """
    arrays = {}
    if uncertainties is not None:
        if np.ndim(uncertainties) != 1:
            raise InvalidTensorError(
                f"`uncertainties` has shape {np.shape(uncertainties)}; give one value per row"
            )
        column = np.reshape(uncertainties, (-1, 1))
        arrays["uncertainties"] = validate_features(column, "uncertainties")
    if embeddings is not None:
        arrays["embeddings"] = validate_features(embeddings, "embeddings")
        header.dimension = arrays["embeddings"].shape[1]
        arrays["labelled_embeddings"] = validate_labelled_features(
            labelled_embeddings, header.dimension
        )
    array_messages = (
        build_message(pb.SelectFromFeaturesRequest, **{field_name: chunk})
        for field_name, array in arrays.items()
        for chunk in _iter_float32_chunks(array)
    )
    return chain([header], array_messages)


def _iter_float32_chunks(array: np.ndarray) -> Iterator[bytes]:
    """Yield `array` as row-major little-endian float32, in chunks of `CHUNK_BYTES`."""
    buffer = array.astype("<f4", copy=False).ravel().view(np.uint8)
    for start in range(0, len(buffer), CHUNK_BYTES):
        yield buffer[start : start + CHUNK_BYTES].tobytes()


class DetectionStream:
    """The messages of a `SelectFromDetections` call.

    Images are consumed lazily, so their features are never in memory together. Make the call inside
    a `with` block on this object: an exception from the iteration is raised when the block exits.

    Attributes:
        image_names: The names of the images sent so far, in order.
    """

    def __init__(
        self, header: pb.SelectFromDetectionsRequest, images: Iterable[Mapping[str, Any]]
    ) -> None:
        self._header = header
        self._images = images
        self._error: Exception | None = None
        self.image_names: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._error:
            raise self._error from None

    def __iter__(self) -> Iterator[pb.SelectFromDetectionsRequest]:
        yield self._header
        try:
            image_messages = chain.from_iterable(map(self._iter_image_messages, self._images))
            for chunk in chunk_messages(image_messages):
                yield pb.SelectFromDetectionsRequest(images=chunk)
        except Exception as error:
            self._error = error
            # gRPC would log a raised exception. An unnamed image makes the service reject the call.
            yield pb.SelectFromDetectionsRequest(images=[pb.ImageDetections()])

    def _iter_image_messages(self, image: Mapping[str, Any]) -> Iterator[pb.ImageDetections]:
        name = str(image.get("name", f"image {len(self.image_names)}"))
        _validate_image_keys(image, name)
        # The service would read consecutive messages with one name as parts of one image.
        if self.image_names and self.image_names[-1] == name:
            raise MalformedRequestError(f"two images are named {name!r}; give each a unique name")
        self.image_names.append(name)
        yield build_message(
            pb.ImageDetections, name=name, width=image["width"], height=image["height"]
        )
        for field_name in DETECTION_FIELDS:
            if image.get(field_name) is not None:
                array = _validate_detection_array(image, name, field_name)
                for chunk in _iter_float32_chunks(array):
                    yield build_message(pb.ImageDetections, name=name, **{field_name: chunk})


def _validate_image_keys(image: Mapping[str, Any], image_name: str) -> None:
    unknown_keys = image.keys() - _ALLOWED_IMAGE_KEYS
    missing_keys = _REQUIRED_IMAGE_KEYS - image.keys()
    if unknown_keys or missing_keys:
        key = min(unknown_keys | missing_keys)
        problem = "has the unknown key" if key in unknown_keys else "lacks"
        raise InvalidTensorError(
            f"image {image_name!r} {problem} {key!r}; "
            f"give name, width, height and boxes, and any of {', '.join(DETECTION_FIELDS[1:])}"
        )


def _validate_detection_array(
    image: Mapping[str, Any], image_name: str, field_name: str
) -> np.ndarray:
    """Return `image[field_name]` as a float32 array with one row per box."""
    try:
        array = np.asarray(image[field_name], "<f4")
        box_count = len(image["boxes"])
    except TypeError, ValueError, RuntimeError:
        raise InvalidTensorError(
            f"image {image_name!r}: {field_name} is not an array of numbers; convert it to one"
        ) from None
    if array.size == 0 and box_count == 0:
        return array
    if array.shape[:1] != (box_count,) or (field_name == "boxes" and array.shape[1:] != (4,)):
        raise InvalidTensorError(
            f"image {image_name!r}: {field_name} has shape {array.shape}; "
            f"give one row for each of its {box_count} boxes, and four numbers per box"
        )
    return array
