"""The layout of the directory that stores a project's state."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_WORKSPACE = "skysift-workspace"


@dataclass(frozen=True)
class Workspace:
    """The paths inside the workspace directory `root`, which need not exist."""

    root: Path

    @property
    def ledger(self) -> Path:
        """The SQLite database of scenes, batches and labels."""
        return self.root / "ledger.sqlite"

    @property
    def models(self) -> Path:
        """The root of the model repository."""
        return self.root / "models"

    @property
    def cache(self) -> Path:
        """The root of the score cache, which can be rebuilt."""
        return self.root / "cache"
