"""Selecting a batch and writing its directory, in steps that a repeated call resumes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import grpc

from skysift.connection import Connection
from skysift.formats.readers.dispatch import read_labels
from skysift.formats.readers.label_file import LabelOptions
from skysift.formats.registry import BATCH_FORMATS
from skysift.formats.writers.batch_directory import BatchDirectory
from skysift.formats.writers.batch_export import BatchExport, Prefill
from skysift.message_conversion import message_to_dict
from skysift.request_streams import build_review_messages
from skysift.results import BatchResult
from skysift_core.enums import PickStatus
from skysift_core.errors import (
    InvalidAoiError,
    InvalidOptionError,
    LimitExceededError,
    UnreadableSceneError,
)
from skysift_core.rpc.messages import build_message
from skysift_core.rpc.snapshot_stream import read_objects, read_scene
from skysift_core.rpc.status import build_error
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.v1 import selection_pb2 as pb

_MAX_AOI_BYTES = 3 << 20
_PLACEHOLDER_CLASS = "object"


@dataclass(frozen=True)
class BatchExportOptions:
    """The contents of a batch directory. `Client.select` describes the fields."""

    format: str = "geojson"
    chips: bool = True
    chip_bands: Sequence[int] = ()
    prefill: bool = True
    image_url: str | None = None

    def __post_init__(self) -> None:
        if self.format not in BATCH_FORMATS:
            raise InvalidOptionError(
                f"`format` is {self.format!r}; choose from {', '.join(BATCH_FORMATS)}"
            )
        if BATCH_FORMATS[self.format].file_names and not self.chips:
            raise InvalidOptionError(
                f"the format {self.format!r} requires chips; do not disable them"
            )


def read_aoi(path: Path, crs: str | None, layer: str | None) -> list[pb.Labels]:
    """Read the polygons of an area of interest from a vector file, as `SelectRequest.aoi`."""
    # No feature has the property "\0", so every polygon is accepted with the default class.
    options = LabelOptions(
        crs=crs, layer=layer, class_property="\0", default_class="area", statuses=False
    )
    messages = list(read_labels(path, options).iter_messages())
    if sum(message.ByteSize() for message in messages) > _MAX_AOI_BYTES:
        raise LimitExceededError(
            f"{path} has over 3 MiB of shapes (190,000 vertices); simplify them"
        )
    if any(label.image for message in messages for label in message.objects):
        raise InvalidAoiError(
            f"{path} is not a vector file; give GeoJSON, a GeoPackage or a Shapefile"
        )
    return messages


@dataclass
class BatchExporter:
    """Runs selections and writes their batch directories.

    In its methods, `arguments` holds the scalar fields of `SelectRequest`, with None for a field
    that is not set, and `aoi` is the result of `read_aoi` or empty.
    """

    connection: Connection
    progress: ProgressCallback

    def select_batch(self, arguments: Mapping[str, Any], aoi: list[pb.Labels]) -> BatchResult:
        """Select a new batch without writing any file."""
        request = build_message(pb.SelectRequest, **arguments, aoi=aoi)
        return self.connection.get_batch(self._run_selection(request, directory=None))

    def export_batch(
        self,
        arguments: Mapping[str, Any],
        aoi: list[pb.Labels],
        output_directory: Path,
        options: BatchExportOptions,
    ) -> BatchResult:
        """Select the batch of `output_directory` unless it exists, and write its missing files."""
        request = build_message(pb.SelectRequest, **arguments)
        # Probe the service first, so that an unreachable one leaves no directory behind.
        self.connection.get_first_scene()
        directory = BatchDirectory(output_directory)
        request.request_id = directory.claim_request(_normalize_arguments(request, arguments, aoi))
        request.aoi.extend(aoi)
        if not directory.picks_path.exists():
            self._run_selection(request, directory)

        batch = self.connection.get_batch(request.request_id)
        directory.write_picks(batch["picks"])
        released_count = sum(pick["status"] == PickStatus.RELEASED for pick in batch["picks"])
        if released_count:
            batch["notes"].append(
                f"{released_count} of these picks were released; set `out` to a new directory"
            )
        if options.chips:
            self._write_chips(directory, batch, options.chip_bands)

        batch_format = BATCH_FORMATS[options.format]
        tool_paths = [output_directory / name for name in batch_format.file_names]
        if not all(path.exists() for path in tool_paths):
            export = self._prepare_export(directory, batch, options)
            self.progress(f"writing the files for {options.format}", 0, 0)
            batch_format.write(export)
        batch["files"] = [str(path) for path in (directory.picks_path, *tool_paths)]
        return batch

    def _run_selection(self, request: pb.SelectRequest, directory: BatchDirectory | None) -> str:
        """Return the id of the finished batch.

        `directory` is freed for other arguments only when the selection has certainly failed. After
        a transport error it keeps the request id, so that a repeated call resumes the operation.
        """
        with self.connection.open_stub() as stub:
            try:
                operation = stub.Select(request)
            except grpc.RpcError as error:
                if directory and error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    directory.abandon_request()
                raise
        operation = self.connection.wait_for_operation(operation, self.progress)
        if operation.HasField("error"):
            if directory:
                directory.abandon_request()
            raise build_error(operation.error)
        return pb.Batch.FromString(operation.response.value).id

    def _write_chips(
        self, directory: BatchDirectory, batch: BatchResult, bands: Sequence[int]
    ) -> None:
        """Write the missing chips. A failure to render some becomes the last note of `batch`."""
        missing_ids = directory.find_missing_chips(pick["id"] for pick in batch["picks"])
        if not missing_ids:
            return
        try:
            chips = self.connection.iter_chips(batch["id"], missing_ids, bands)
            for written_count, (pick_id, png) in enumerate(chips, 1):
                directory.write_chip(pick_id, png)
                self.progress("writing chips", written_count, len(missing_ids))
        except UnreadableSceneError as error:
            batch["notes"].append(str(error))

    def _prepare_export(
        self, directory: BatchDirectory, batch: BatchResult, options: BatchExportOptions
    ) -> BatchExport:
        """Collect the input of a format's writer, for the picks that have a chip."""
        missing_ids = directory.find_missing_chips(pick["id"] for pick in batch["picks"])
        skipped_statuses = dict.fromkeys(missing_ids, PickStatus.SKIPPED)
        picks = [pick for pick in batch["picks"] if pick["id"] not in skipped_statuses]
        if not picks:
            raise UnreadableSceneError(batch["notes"][-1])  # The note from `_write_chips`.
        scenes = {
            scene.name: read_scene(scene) for scene in self.connection.iter_scenes(batch["id"])
        }
        if skipped_statuses:
            # No labeller sees these picks, so `all_reviewed` must not mark them as done.
            header = pb.SubmitLabelsRequest(batch=batch["id"])
            with self.connection.open_stub() as stub:
                stub.SubmitLabels(chain([header], build_review_messages(skipped_statuses)))
            batch["notes"].append(f"those {len(skipped_statuses)} pick(s) are marked as skipped")
        classes, prefills = self._fetch_prefills(batch, classes_only=not options.prefill)
        if not classes and options.format != "qgis":
            classes = [_PLACEHOLDER_CLASS]
            batch["notes"].append(
                f"the workspace has no classes yet, so the only one is {_PLACEHOLDER_CLASS!r}; "
                "rename it in the labelling tool, and add any others"
            )
        return BatchExport(directory.root, picks, scenes, classes, prefills, options.image_url)

    def _fetch_prefills(
        self, batch: BatchResult, classes_only: bool
    ) -> tuple[list[str], dict[str, list[Prefill]]]:
        """Return the classes and the predictions per pick id, and extend the notes of `batch`."""
        request = pb.StreamPrefillsRequest(batch=batch["id"], classes_only=classes_only)
        prefills: dict[str, list[Prefill]] = {}
        with self.connection.open_stub() as stub:
            responses = stub.StreamPrefills(request)
            header = next(responses)
            for response in responses:
                scores = (message.score for message in response.objects)
                prefills.setdefault(response.pick, []).extend(
                    zip(read_objects(response.objects), scores, strict=True)
                )
                self.progress("pre-filling", len(prefills), len(batch["picks"]))
        batch["notes"].extend(header.notes)
        return list(header.classes), prefills


def _normalize_arguments(
    request: pb.SelectRequest, arguments: Mapping[str, Any], aoi: list[pb.Labels]
) -> dict[str, Any]:
    """Return `arguments` as request.json stores them: JSON types, and a digest for `aoi`."""
    request_fields = message_to_dict(request)
    normalized = {
        name: None if value is None else request_fields[name] for name, value in arguments.items()
    }
    # The first message is a header with the file's name, which may differ between calls.
    aoi_bytes = b"".join(message.SerializeToString(deterministic=True) for message in aoi[1:])
    normalized["aoi"] = hashlib.sha256(aoi_bytes).hexdigest()[:16] if aoi else None
    return normalized
