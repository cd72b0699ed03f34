"""Size-limited extraction of zipped label files."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

from skysift_core.errors import LimitExceededError, MalformedFileError

MAX_EXTRACTED_BYTES = 4 << 30
MAX_MEMBERS = 2_000_000


def extract_zip(archive_path: Path, output_directory: Path, suffixes: Collection[str]) -> None:
    """Extract only the members with one of `suffixes`, since an export may include its images."""
    try:
        with zipfile.ZipFile(archive_path) as archive:
            members = [
                member
                for member in archive.infolist()
                if Path(member.filename).suffix.lower() in suffixes
            ]
            extracted_bytes = sum(member.file_size for member in members)
            if len(members) > MAX_MEMBERS or extracted_bytes > MAX_EXTRACTED_BYTES:
                raise LimitExceededError(
                    f"{archive_path} contains over 4 GiB of labels or over {MAX_MEMBERS:,} "
                    "label files; split the archive"
                )
            for member in members:
                # Some Windows tools store backslashes as path separators.
                member.filename = member.filename.replace("\\", "/")
                archive.extract(member, output_directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise MalformedFileError(
            f"{archive_path} cannot be extracted ({str(error)[:120]}); export it again"
        ) from None
