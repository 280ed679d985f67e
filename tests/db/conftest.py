import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

PASSWORD = "s3cret-w0rd"


@pytest.fixture(scope="session")
def postgresql_server():
    """A real server on loopback, as a URL without a database."""
    pytest.importorskip("psycopg")
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("needs PostgreSQL's server")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "tuner", "-A", "scram-sha-256", "--pwfile=password", "--no-sync", "-E", "UTF8")
        run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "start")
        yield f"postgresql+psycopg://tuner:{PASSWORD}@127.0.0.1:{port}"
        run("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture
def postgresql(postgresql_server):
    import sqlalchemy as sa

    name = f"test_{uuid.uuid4().hex}"
    engine = sa.create_engine(f"{postgresql_server}/postgres", isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    return f"{postgresql_server}/{name}"


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    """A database that does not hold anything yet."""
    return f"sqlite:///{tmp_path}/url.db" if request.param == "sqlite" else request.getfixturevalue("postgresql")
