"""Opens a workspace's ledger directly, for benchmarks that bypass the selection service's API."""

from contextlib import closing
from pathlib import Path

from selection_service.ledger.database import Ledger
from selection_service.pool.tile_pool import TilePool


def load_tile_pool(workspace: Path) -> TilePool:
    """Return the current state of the workspace's pool."""
    with closing(Ledger(f"{workspace}/ledger.sqlite")) as ledger, ledger.begin_read() as connection:
        return TilePool(connection)
