"""The directory that delivers a batch to labellers. Its files are never overwritten."""

import json
import os
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from skysift.formats.readers.parsing import load_json, translate_parse_errors
from skysift.results import PickResult
from skysift_core.errors import InvalidPathError, RequestMismatchError
from skysift_core.runtime.atomic_write import write_atomically

_FORMAT_VERSION = 1


class BatchDirectory:
    """The files that every batch format has: request.json, batch.geojson and chips/."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.picks_path = root / "batch.geojson"
        self._request_file = root / "request.json"

    def claim_request(self, arguments: dict[str, Any]) -> str:
        """Return the directory's request id. The first call stores it, so that a rerun reuses it.

        Raises:
            RequestMismatchError: The directory contains a batch with other `arguments`.
        """
        if self.picks_path.exists() and not self._request_file.exists():
            raise RequestMismatchError(
                f"{self.root} already contains another batch.geojson; choose another `out`"
            )
        request = {
            "format_version": _FORMAT_VERSION,
            "id": uuid.uuid4().hex,
            "arguments": arguments,
        }
        self.root.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), self._request_file.open("x") as stream:
            stream.write(json.dumps(request, indent=1))
        stored_arguments = self._read_request_field("arguments")
        for name, value in arguments.items():
            if stored_arguments.get(name) != value:
                raise RequestMismatchError(
                    f"{self.root} contains a batch with {name} {stored_arguments.get(name)!r}, "
                    f"not {value!r}; repeat its arguments, or choose another `out`"
                )
        return self.get_batch_id()

    def abandon_request(self) -> None:
        """Undo `claim_request`. Call this only if the request is known to have made no batch."""
        self._request_file.unlink(missing_ok=True)
        with suppress(OSError):
            self.root.rmdir()

    def exists(self) -> bool:
        """Return whether the directory contains both request.json and batch.geojson."""
        return self._request_file.is_file() and self.picks_path.is_file()

    def get_batch_id(self) -> str:
        """Return the id in request.json, which identifies both the request and its batch."""
        return str(self._read_request_field("id"))

    def _read_request_field(self, key: str) -> Any:
        if not self._request_file.is_file():
            raise InvalidPathError(
                f"{self.root} has no request.json; pass the output directory of a selection"
            )
        request = load_json(self._request_file)
        with translate_parse_errors(self._request_file, "top level"):
            return request[key]

    def write_picks(self, picks: Sequence[PickResult]) -> None:
        """Write batch.geojson if it is missing, one feature per line to ease editing statuses."""
        if self.picks_path.exists():
            return
        lines = []
        for pick in picks:
            properties = {key: value for key, value in pick.items() if key != "corners"}
            ring = [*pick["corners"], pick["corners"][0]]
            geometry = {"type": "Polygon", "coordinates": [ring]}
            feature = {"type": "Feature", "properties": properties, "geometry": geometry}
            lines.append(json.dumps(feature))
        text = '{"type": "FeatureCollection", "features": [\n' + ",\n".join(lines) + "\n]}\n"
        write_atomically(self.picks_path, text.encode())

    def find_missing_chips(self, pick_ids: Iterable[str]) -> list[str]:
        """Return those `pick_ids` that have no chip file."""
        return [pick_id for pick_id in pick_ids if not self._get_chip_path(pick_id).exists()]

    def write_chip(self, pick_id: str, png: bytes) -> None:
        """Write a pick's chip to chips/PICK_ID.png."""
        path = self._get_chip_path(pick_id)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, png)

    def _get_chip_path(self, pick_id: str) -> Path:
        # The id comes from the service, and must not select a path outside the directory.
        return self.root / "chips" / f"{Path(pick_id).name}.png"


def resolve_batch_id(batch: str | os.PathLike[str]) -> str:
    """Return the id of `batch`, which is a batch id or the path of a batch directory."""
    has_id_syntax = isinstance(batch, str) and batch.replace("-", "").replace("_", "").isalnum()
    if has_id_syntax and not Path(batch).exists():
        return str(batch)
    return BatchDirectory(Path(batch)).get_batch_id()
