"""The ledger's tables. Changing them requires a new `FORMAT_VERSION` and a migration."""

from enum import StrEnum

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

from skysift_core.enums import BatchState, PickKind, PickStatus, Split

FORMAT_VERSION = 3


class _EnumText[E: StrEnum](TypeDecorator[E]):
    """A TEXT column that stores the values of `enum_class` and loads them as members."""

    impl = Text
    cache_ok = True

    def __init__(self, enum_class: type[E]) -> None:
        super().__init__()
        self.enum_class = enum_class

    def process_bind_param(self, value: E | None, dialect: Dialect) -> str | None:
        # Drivers adapt enums differently, so they receive a plain string.
        return None if value is None else self.enum_class(value).value

    def process_result_value(self, value: str | None, dialect: Dialect) -> E | None:
        return None if value is None else self.enum_class(value)


metadata = MetaData()
# SQLite auto-increments only an INTEGER primary key, which has 64 bits there.
_LARGE_ID = BigInteger().with_variant(Integer, "sqlite")

workspace = Table(
    "workspace",
    metadata,
    Column("format_version", Integer, primary_key=True, autoincrement=False),
    Column("revision", BigInteger, nullable=False),
    Column("settings", JSON, nullable=False),
)

scenes = Table(
    "scenes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("path", Text, nullable=False, unique=True),
    # The path as the user gave it, with symbolic links unresolved. Label files refer to it.
    Column("listed_path", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("width", Integer, nullable=False),
    Column("height", Integer, nullable=False),
    Column("bands", Integer, nullable=False),
    Column("dtype", Text, nullable=False),
    Column("crs", Text, nullable=False),
    Column("transform", JSON, nullable=False),
    Column("band_numbers", JSON, nullable=False),
    Column("scale", Double, nullable=False),
    Column("split", _EnumText(Split), nullable=False),
    Column("tiles", BigInteger, nullable=False),
    Column("reviewed", Boolean, nullable=False, default=False),
    # Whether Skysift, rather than the user, moved the scene to the validation split.
    Column("set_aside", Boolean, nullable=False, default=False),
)

# A batch's row also records the selection operation that produces it.
batches = Table(
    "batches",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("arguments", JSON, nullable=False),
    Column("state", _EnumText(BatchState), nullable=False),
    Column("owner", Text),
    Column("lease_until", Double),
    Column("progress", JSON),
    Column("outcome", JSON),
    # The workspace's classes at the time of selection, which the labellers search for.
    Column("classes", JSON),
)

picks = Table(
    "picks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("batch_id", ForeignKey("batches.id"), nullable=False, index=True),
    Column("scene_id", ForeignKey("scenes.id"), nullable=False, index=True),
    Column("area", JSON, nullable=False),
    Column("chip", JSON, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("score", Double, nullable=False),
    Column("reason", Text, nullable=False),
    Column("status", _EnumText(PickStatus), nullable=False, index=True),
    Column("kind", _EnumText(PickKind), nullable=False),
    Column("cost", Integer, nullable=False),
)

# The objects that a model pre-filled. An import uses them to detect unmodified predictions.
prefills = Table(
    "prefills",
    metadata,
    Column("pick_id", ForeignKey("picks.id"), primary_key=True),
    # A list of [class name, hexadecimal WKB, score].
    Column("objects", JSON, nullable=False),
)

# Label records: what one import gave to one scene or pick. Rows are superseded, never deleted.
answers = Table(
    "answers",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("scene_id", ForeignKey("scenes.id"), nullable=False, index=True),
    Column("batch_id", ForeignKey("batches.id")),
    Column("slot", Text, nullable=False),
    Column("area", JSON),
    Column("chip", JSON),
    Column("classes", JSON, nullable=False),
    Column("source", Text, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("superseded_in", BigInteger),
    Column("kind", _EnumText(PickKind), nullable=False),
)

IS_CURRENT_RECORD = answers.c.superseded_in.is_(None)

# The annotations of the label records, as they were imported.
drawings = Table(
    "drawings",
    metadata,
    Column("id", _LARGE_ID, primary_key=True),
    Column("answer_id", ForeignKey("answers.id"), nullable=False, index=True),
    Column("class_name", Text, nullable=False),
    Column("wkb", LargeBinary, nullable=False),
)

# Derived data: the annotations of the current label records, merged into whole objects.
objects = Table(
    "objects",
    metadata,
    Column("id", _LARGE_ID, primary_key=True),
    Column("scene_id", ForeignKey("scenes.id"), nullable=False, index=True),
    Column("class_name", Text, nullable=False, index=True),
    Column("wkb", LargeBinary, nullable=False),
)

# The responses to write requests, which are returned again on a retry.
requests = Table(
    "requests",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("reply", JSON, nullable=False),
)
