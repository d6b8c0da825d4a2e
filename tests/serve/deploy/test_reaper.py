"""The reaper, with sleeping processes in place of Ray's."""

import subprocess
import sys

import psutil
import pytest

from tests.support.servers import eventually, none_survive

DRIVER = """
import subprocess, sys
from mercury_serve.deploy.reaper import reaper

def orphan():
    subprocess.run("sleep 300 >/dev/null & echo $!", shell=True)

orphan()
with reaper(sys.argv[1]):
    orphan()
    input()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_it_ends_the_orphans_of_its_own_run_and_no_others(tmp_path, is_killed):
    (folder := tmp_path / "run").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", DRIVER, folder], **pipes) as driver:
        earlier, own = (psutil.Process(int(driver.stdout.readline())) for _ in range(2))
        try:
            driver.kill() if is_killed else driver.communicate(b"\n")
            eventually(lambda: not folder.exists())
            assert (none_survive([own]), none_survive([earlier])) == (True, False)
        finally:
            earlier.kill()
