"""The format-independent result of reading labels, and the options that control reading."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from skysift.formats.readers.class_names import ClassNames, resolve_class_names
from skysift.formats.readers.parsing import describe_parse_error, is_parse_error, wrap_parse_error
from skysift_core.enums import PickStatus
from skysift_core.errors import InvalidLabelError, LimitExceededError
from skysift_core.limits import MAX_VERTICES
from skysift_core.rpc.messages import CHUNK_BYTES, build_message, chunk_messages
from skysift_core.v1 import selection_pb2 as pb

# Up to four float64 values per vertex, plus ring headers. The service counts vertices exactly.
_MAX_WKB_BYTES = 36 * MAX_VERTICES
_MAX_NAME_LENGTH = 4096
# An allowance for the protobuf tags and lengths of one object.
_OBJECT_OVERHEAD_BYTES = 16


@dataclass(frozen=True)
class LabelOptions:
    """Options for reading labels.

    Attributes:
        format: A name or an alias in `LABEL_FORMATS`. By default it is detected from the files.
        crs: The CRS of a vector file that declares none and is not in longitude and latitude.
        layer: The layer to read from a GeoPackage that has several.
        class_property: The property or column that holds the class.
        default_class: The class of objects that have no class, or only an id without a name.
        class_names: The names for class ids: a sequence in id order, a comma-separated string, or
            the path of a file.
        new_classes: The classes that the labels may add to the workspace, or True for any.
        skip_invalid: Whether to skip invalid labels instead of rejecting the file.
        statuses: Whether to read pick statuses. If not, a pick's feature is an ordinary object.
    """

    format: str | None = None
    crs: str | None = None
    layer: str | None = None
    class_property: str = "class"
    default_class: str | None = None
    class_names: str | os.PathLike[str] | Sequence[str] = ()
    new_classes: Sequence[str] | bool = ()
    skip_invalid: bool = False
    statuses: bool = True


class LabelFile:
    """The labels of one file, directory or zip, which a reader accumulates.

    Objects are kept in serialized chunks, so that a million of them take little memory.

    Attributes:
        path: The path that the user gave.
        options: The options for reading.
        root: The directory whose files are read (temporary for a zip), or else the single file.
        nearby_paths: The files in which a reader may look for class names and images.
        only_scene: The scene that a single mask file labels, whatever the mask's name.
        class_names: The names for class ids and colours.
        declared_classes: The classes that were searched for, if the format lists them.
        images: The images that the labels list, with or without objects.
        statuses: The status of each pick in the labels, by pick id.
        has_review_state: Whether the format records for every pick if it was reviewed.
        masks: The paths of the mask rasters, which must not be added as scenes.
    """

    def __init__(self, path: Path, options: LabelOptions) -> None:
        self.path = path
        self.options = options
        self.root = path
        self.nearby_paths: list[Path] = []
        self.only_scene: str | None = None
        self.class_names: ClassNames = resolve_class_names(options.class_names)
        self.declared_classes: list[str] = []
        self.images: list[pb.ListedImage] = []
        self.statuses: dict[str, PickStatus] = {}
        self.has_review_state = False
        self.mask_paths: list[Path] = []
        self._notes: dict[str, None] = {}  # An ordered set.
        self._skip_reasons: list[str] = []
        self._serialized_chunks: list[bytes] = []
        self._chunk = pb.Labels()
        self._chunk_bytes = 0

    def guard_entry(self, source_path: Path, origin: str) -> _EntryGuard:
        """Return a context manager for reading one entry, such as "line 7" of `source_path`.

        Entering it gives the entry's origin, prefixed with the relative path if `root` is a
        directory. A parse error in the block is raised with that origin, or is recorded and
        suppressed if `options.skip_invalid` is set.
        """
        # The identity test avoids a slow path comparison for each entry of a single file.
        if source_path is not self.root and source_path != self.root:
            origin = f"{source_path.relative_to(self.root)}, {origin}"
        return _EntryGuard(self, origin)

    def add_object(
        self,
        class_name: str,
        wkb: bytes,
        origin: str,
        crs: str = "",
        relative: bool = False,
        **location: str,
    ) -> None:
        """Append one labelled object.

        Args:
            class_name: The object's class.
            wkb: The object's geometry.
            origin: The entry that the object comes from, as `guard_entry` gives it.
            crs: The CRS that the file declares, if any.
            relative: Whether the coordinates are fractions of the image size.
            **location: At most one of `image`, `scene` and `pick`.
        """
        if len(wkb) > _MAX_WKB_BYTES:
            raise InvalidLabelError(
                f"the geometry has more than {MAX_VERTICES:,} vertices; simplify it"
            )
        name_length = len(class_name) + sum(map(len, location.values()))
        if name_length > _MAX_NAME_LENGTH:
            raise LimitExceededError(
                f"the class and image names have over {_MAX_NAME_LENGTH:,} characters; shorten them"
            )
        chunk = self._chunk
        if self._chunk_bytes > CHUNK_BYTES or (chunk.crs, chunk.relative) != (crs, relative):
            self._flush_chunk()
            self._chunk = chunk = pb.Labels(crs=crs, relative=relative)
        chunk.objects.add(class_name=class_name, wkb=wkb, origin=origin, **location)
        self._chunk_bytes += len(wkb) + len(origin) + name_length + _OBJECT_OVERHEAD_BYTES

    def get_class_name(self, class_id: str) -> str:
        """Return the name for `class_id`; without class names, the default class or the id."""
        if self.class_names:
            if (name := self.class_names.get(class_id)) is None:
                raise InvalidLabelError(f"class {class_id} has no name; add one to `class_names`")
            return name
        if not self.options.default_class:
            self.add_note("the classes have only numeric ids; set `class_names` to name them")
        return self.options.default_class or class_id

    def add_note(self, note: str) -> None:
        """Record a note for the user. Duplicates are dropped."""
        self._notes[note] = None

    def record_skipped_entry(self, reason: str) -> None:
        """Count an invalid entry that was skipped."""
        self._skip_reasons.append(reason)

    def get_notes(self) -> list[str]:
        """Return the recorded notes, followed by a summary of any skipped entries."""
        notes = list(self._notes)
        if reasons := self._skip_reasons:
            notes.append(f"{len(reasons)} unreadable label(s) were skipped, such as {reasons[0]}")
        return notes

    def iter_messages(self) -> Iterator[pb.Labels]:
        """Return an iterator over the header, image and object messages. It consumes the objects.

        The header is built eagerly, because gRPC hides errors that a request iterator raises.
        """
        self._flush_chunk()
        new_classes = self.options.new_classes
        accept_all_new_classes = new_classes is True
        if isinstance(new_classes, bool):
            new_classes = ()
        elif isinstance(new_classes, str):
            new_classes = [new_classes]
        header = build_message(
            pb.Labels,
            # A path may contain surrogates, which a protobuf string cannot hold.
            source=str(self.path).encode(errors="replace").decode(),
            crs=self.options.crs,
            new_classes=new_classes,
            classes=self.declared_classes,
            accept_all_new_classes=accept_all_new_classes,
            skip_invalid=self.options.skip_invalid,
        )
        image_messages = (pb.Labels(images=images) for images in chunk_messages(self.images))
        return chain([header], image_messages, self._drain_chunks())

    def _drain_chunks(self) -> Iterator[pb.Labels]:
        while self._serialized_chunks:
            chunk = pb.Labels.FromString(self._serialized_chunks.pop(0))
            chunk.crs = self.options.crs or chunk.crs
            yield chunk

    def _flush_chunk(self) -> None:
        if self._chunk_bytes:
            self._serialized_chunks.append(self._chunk.SerializeToString())
        self._chunk = pb.Labels()
        self._chunk_bytes = 0


class _EntryGuard:
    """The result of `LabelFile.guard_entry`. A class is cheaper per entry than a generator."""

    def __init__(self, label_file: LabelFile, origin: str) -> None:
        self._label_file = label_file
        self._origin = origin

    def __enter__(self) -> str:
        return self._origin

    def __exit__(self, error_class: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or not is_parse_error(error):
            return False
        if not self._label_file.options.skip_invalid:
            raise wrap_parse_error(error, self._label_file.path, self._origin) from None
        reason, _, _ = describe_parse_error(error).partition(";")  # Without the remedy.
        self._label_file.record_skipped_entry(f"{self._origin}: {reason}")
        return True
