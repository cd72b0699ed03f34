"""Assembly of streamed `Labels` messages into one submission."""

from sys import intern

import numpy as np

from selection_service.labels.submission import Label, ListedImage, Submission
from skysift_core.errors import MalformedRequestError
from skysift_core.geometry.wkb import encode_box_wkb
from skysift_core.v1 import selection_pb2 as pb


class SubmissionBuilder:
    """Accumulates the parts of a label file. `submission` is None until the first part."""

    def __init__(self) -> None:
        self.submission: Submission | None = None
        self._default_crs = ""

    def add_part(self, part: pb.Labels) -> None:
        """Append the part's classes, images and labels. The first part also sets the options."""
        if self.submission is None:
            self._default_crs = part.crs
            self.submission = Submission(
                source=" ".join(part.source.split()) or "the labels",
                accept_all_new_classes=part.accept_all_new_classes,
                skip_invalid=part.skip_invalid,
            )
        submission = self.submission
        submission.classes += part.classes
        submission.new_classes += part.new_classes
        submission.images += map(_parse_listed_image, part.images)
        # Many labels repeat the same names, so interning them saves memory.
        crs = intern(part.crs or self._default_crs)
        is_relative = part.relative
        submission.labels += [
            Label(
                class_name=intern(label.class_name),
                wkb=label.wkb or _encode_box(label.box),
                image=intern(label.image),
                scene=intern(label.scene),
                pick=intern(label.pick),
                origin=label.origin or f"label {label_number}",
                crs=crs,
                relative=is_relative,
            )
            for label_number, label in enumerate(part.objects, len(submission.labels) + 1)
        ]


def _encode_box(box: pb.Box) -> bytes:
    return encode_box_wkb(box.min_x, box.min_y, box.max_x, box.max_y)


def _parse_listed_image(image: pb.ListedImage) -> ListedImage:
    transform = tuple(image.transform)
    if image.crs and not (len(transform) == 6 and np.isfinite(transform).all() and image.width > 0):
        raise MalformedRequestError(
            f"image {image.name!r} has a CRS but no valid size or transform; "
            "set its width, its height and a transform of 6 finite numbers"
        )
    return ListedImage(
        image.name, image.width, image.height, image.partly_reviewed, image.crs, transform
    )
