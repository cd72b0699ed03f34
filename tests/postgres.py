"""`pytest --postgres` stores the ledger of every test on a real PostgreSQL server."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from sqlalchemy import create_engine

from selection_service.ledger import database
from tests.processes import find_program


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help=__doc__)


@pytest.fixture(scope="session")
def postgres_socket_directory():
    """Run a PostgreSQL server that listens only on a Unix socket, and yield its directory."""
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    pg_ctl = find_program("pg_ctl")
    with TemporaryDirectory() as directory:

        def run_pg_ctl(*arguments):
            command = [pg_ctl, "--silent", "--pgdata", f"{directory}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=directory)

        if user:
            shutil.chown(directory, user)
        run_pg_ctl("init", "-o", "--auth trust --username skysift --encoding UTF8 --no-sync")
        run_pg_ctl("start", "--log", f"{directory}/log", "-o", f"-h '' -k {directory} -F")
        yield directory
        run_pg_ctl("stop", "--mode", "immediate")


@pytest.fixture(scope="session")
def get_database_url(postgres_socket_directory):
    """Yield a function that returns the URL of a key's database, which it creates on first use."""

    def format_url(database_name):
        return f"postgresql://skysift@/{database_name}?host={postgres_socket_directory}"

    admin_engine = create_engine(format_url("postgres"), isolation_level="AUTOCOMMIT")
    created_names = set()

    def get_url(key):
        database_name = "d" + hashlib.sha256(str(key).encode()).hexdigest()[:20]
        if database_name not in created_names:
            created_names.add(database_name)
            with admin_engine.connect() as connection:
                connection.exec_driver_sql(f"CREATE DATABASE {database_name}")
        return format_url(database_name)

    yield get_url
    admin_engine.dispose()


@pytest.fixture(autouse=True)
def _redirect_ledger_to_postgres(request, monkeypatch):
    if not request.config.getoption("--postgres"):
        return
    if request.node.get_closest_marker("sqlite"):
        pytest.skip("the test opens the SQLite file")
    get_database_url = request.getfixturevalue("get_database_url")
    create_ledger_engine = database._create_engine

    def create_postgres_engine(location):
        Path(location).parent.mkdir(parents=True, exist_ok=True)
        Path(location).touch()  # The ledger file identifies a directory as a workspace.
        return create_ledger_engine(get_database_url(location))

    monkeypatch.setattr(database, "_create_engine", create_postgres_engine)
