"""The connection to the ledger: creation, transactions and idempotent writes."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import URL, Engine, create_engine, event, func, insert, inspect, select, update
from sqlalchemy import Connection as Connection
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError

from selection_service.ledger import schema
from skysift_core.errors import (
    InvalidAddressError,
    LedgerUnavailableError,
    MalformedRequestError,
    MissingDependencyError,
    RequestMismatchError,
    UnsupportedFormatVersionError,
)

ResponseFields = dict[str, Any]
"""The fields of a response message as JSON-serializable values."""

_BUSY_TIMEOUT_SECONDS = 600
_CREATION_LOCK_KEY = int.from_bytes(b"skysift")


class IdempotencyKey(NamedTuple):
    """The identity of a write request, by which a retry is recognised.

    Attributes:
        id: The request id. The response to a request without one is not stored.
        digest: A digest of the request's content.
        dry_run: Whether the write is rolled back and its response is not stored.
    """

    id: str = ""
    digest: str = ""
    dry_run: bool = False


def require_request_id(request_id: str) -> None:
    """Raise `InvalidArgumentError` unless `request_id` is empty or well-formed."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{0,64}", request_id):
        raise MalformedRequestError(
            "`request_id` is malformed; use up to 64 letters, digits, '-' and '_'"
        )


class Ledger:
    """A connection pool for the ledger at `location`, a SQLite path or a PostgreSQL URL.

    The tables are created if they do not exist. A ledger of another format version raises
    `UnsupportedFormatVersionError` and is not modified.
    """

    def __init__(self, location: str) -> None:
        self._engine = _create_engine(location)
        self._is_sqlite = self._engine.dialect.name == "sqlite"
        if self._is_sqlite:
            event.listen(self._engine, "connect", _configure_sqlite)
        self._create_tables_if_missing()
        self._require_supported_format()

    def close(self) -> None:
        """Close all pooled connections."""
        self._engine.dispose()

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Open a transaction in which all reads see one consistent snapshot."""
        with self._begin_transaction("BEGIN") as connection:
            if not self._is_sqlite:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Open a transaction that excludes the writers of all processes. An error rolls it back."""
        with self._begin_transaction("BEGIN IMMEDIATE") as connection:
            connection.execute(select(schema.workspace.c.revision).with_for_update())
            yield connection

    def write_once(
        self, key: IdempotencyKey, write: Callable[[Connection], ResponseFields]
    ) -> ResponseFields:
        """Run `write` in a transaction, or return its stored response if `key` is a retry.

        Raises:
            RequestMismatchError: `key.id` was used before with another digest.
        """
        if key.dry_run:
            with self.begin_write() as connection:
                response = write(connection)
                connection.rollback()
                return response
        require_request_id(key.id)
        requests = schema.requests
        with self.begin_write() as connection:
            previous = connection.execute(select(requests).where(requests.c.id == key.id)).first()
            if previous and previous.digest != key.digest:
                raise RequestMismatchError(
                    f"`request_id` {key.id} was used for a request with other content; use a new id"
                )
            if previous:
                return dict(previous.reply)
            response = write(connection)
            if key.id:
                connection.execute(
                    insert(requests).values(id=key.id, digest=key.digest, reply=response)
                )
            return response

    @contextmanager
    def _begin_transaction(self, sqlite_begin_statement: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                if self._is_sqlite:
                    connection.exec_driver_sql(sqlite_begin_statement)
                yield connection
        except IntegrityError:
            raise  # A constraint violation is a bug, not an unavailable database.
        except DBAPIError as error:
            detail = " ".join(str(error.orig).split())
            suspects = (
                "the file, its permissions" if self._is_sqlite else "the server, the credentials"
            )
            raise LedgerUnavailableError(
                f"the ledger {self._engine.url.database} cannot be used ({detail}); "
                f"check {suspects} and the free disk space"
            ) from error

    def _create_tables_if_missing(self) -> None:
        with self.begin_read() as connection:
            if inspect(connection).has_table(schema.workspace.name):
                return
        with self._begin_transaction("BEGIN IMMEDIATE") as connection:
            if not self._is_sqlite:  # Another service may be creating the tables concurrently.
                connection.execute(select(func.pg_advisory_xact_lock(_CREATION_LOCK_KEY)))
            schema.metadata.create_all(connection)
            if not connection.execute(select(schema.workspace)).first():
                connection.execute(
                    insert(schema.workspace).values(
                        format_version=schema.FORMAT_VERSION, revision=0, settings={}
                    )
                )

    def _require_supported_format(self) -> None:
        with self.begin_read() as connection:
            format_version = connection.scalar(select(schema.workspace.c.format_version))
        if format_version == schema.FORMAT_VERSION:
            return
        if format_version is not None and format_version > schema.FORMAT_VERSION:
            remedy = "upgrade Skysift"
        else:
            remedy = (
                "export the labels with the version that wrote it, and add them to a new workspace"
            )
        raise UnsupportedFormatVersionError(
            f"the ledger has format {format_version}, but this version of Skysift reads only "
            f"format {schema.FORMAT_VERSION}; {remedy}"
        )


def _create_engine(location: str) -> Engine:
    """Create the engine. No error message quotes `location`, since a URL may hold a password."""
    if "://" not in location:
        Path(location).parent.mkdir(parents=True, exist_ok=True)
        url = URL.create("sqlite", database=str(Path(location).resolve()))
        return create_engine(url, max_overflow=-1)
    try:
        location = re.sub("^postgres(ql)?:", "postgresql+psycopg:", location)
        return create_engine(location, max_overflow=-1, pool_pre_ping=True)
    except ImportError:
        raise MissingDependencyError(
            "a PostgreSQL ledger requires the psycopg driver; "
            "install Skysift with its 'postgres' extra"
        ) from None
    except ArgumentError, ValueError:
        raise InvalidAddressError(
            "the ledger URL is malformed; use the form postgresql://USER@HOST:PORT/DATABASE"
        ) from None


def _configure_sqlite(connection: Any, _connection_record: Any) -> None:
    # By default the driver begins a transaction only at the first write, after the reads.
    connection.isolation_level = None
    connection.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_SECONDS * 1000}")
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")


def get_revision(connection: Connection) -> int:
    """Return the revision, a counter that increases when scenes or labels change."""
    return int(connection.execute(select(schema.workspace.c.revision)).scalar_one())


def increment_revision(connection: Connection) -> int:
    """Increment the revision and return its new value."""
    connection.execute(update(schema.workspace).values(revision=schema.workspace.c.revision + 1))
    return get_revision(connection)
