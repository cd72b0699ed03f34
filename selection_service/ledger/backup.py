"""Online backup of a SQLite ledger."""

import sqlite3
from contextlib import closing
from pathlib import Path

from skysift_core.errors import LedgerUnavailableError


def copy_sqlite_ledger(source: Path, destination: Path) -> None:
    """Write a consistent copy of the ledger at `source` to the new file `destination`."""
    try:
        with closing(sqlite3.connect(source)) as connection:
            connection.execute("VACUUM INTO ?", [str(destination)])
    except sqlite3.Error as error:
        raise LedgerUnavailableError(
            f"{source} cannot be copied ({error}); check the file and the free disk space"
        ) from None
