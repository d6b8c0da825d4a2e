"""An empty store of each kind: SQLite and PostgreSQL."""

import glob
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def postgres():
    """Starts PostgreSQL on a private socket. It refuses to run as root, so root runs it as `nobody`."""
    initdb = shutil.which("initdb") or max(
        glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None
    )
    if initdb is None:
        pytest.skip("needs PostgreSQL's initdb")
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, "nobody")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": folder, **user}
        subprocess.run(
            [initdb, "-D", "data", "-U", "test", "-E", "UTF8", "--no-sync"], check=True, **quiet
        )
        control = [Path(initdb).with_name("pg_ctl"), "-D", "data", "--wait"]
        subprocess.run([*control, "-o", f"-F -k {folder} -h ''", "start"], check=True, **quiet)
        yield folder
        subprocess.run([*control, "-m", "immediate", "stop"], check=True, **quiet)


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/state/batches.sqlite"
    import psycopg

    folder, name = request.getfixturevalue("postgres"), f"db{uuid.uuid4().hex}"
    with psycopg.connect(host=folder, user="test", dbname="postgres", autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    return f"postgresql://test@/{name}?host={folder}"
