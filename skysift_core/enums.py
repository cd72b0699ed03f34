"""Enumerations that all parts share. The values are stored in the ledger and in JSON files."""

from enum import StrEnum


class Task(StrEnum):
    """The problem that a trained model solves."""

    SEGMENT = "segment"
    DETECT = "detect"


class Split(StrEnum):
    """The role of a scene. Only pool scenes are selected from and trained on."""

    POOL = "pool"
    VALIDATION = "validation"
    TEST = "test"


class PickKind(StrEnum):
    """The kind of a pick or of a reviewed area. A fully reviewed scene has the kind TILE."""

    TILE = "tile"
    REGION = "region"
    BOX = "box"


class PickStatus(StrEnum):
    """The review status of a pick. The area of a released pick is back in the pool."""

    PENDING = "pending"
    DONE = "done"
    SKIPPED = "skipped"
    RELEASED = "released"


class BatchState(StrEnum):
    """The state of the selection operation that produces a batch."""

    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"


class BudgetUnit(StrEnum):
    """The unit in which a selection budget is counted."""

    TILES = "tiles"
    OBJECTS = "objects"
