import shutil
from contextlib import ExitStack

import pytest

from mercury_engines.models.sources.hub import hub_snapshot
from mercury_engines.models.sources.source import DEFAULT_MODEL, locate
from tests.pods.images import STATE
from tests.pods.node import ADDRESS, start_node
from tests.support.hub import hub_on


@pytest.fixture(scope="session")
def plane():
    """The logs of the node and its pods stay in .venv/pods/node until the next run."""
    shutil.rmtree(folder := STATE / "node", ignore_errors=True)
    folder.mkdir()
    with ExitStack() as cleanup:
        yield start_node(folder, cleanup)


@pytest.fixture(scope="session")
def hub(plane):
    folder = locate(DEFAULT_MODEL, offline=True).folder
    name, commit = hub_snapshot(folder)
    with hub_on(ADDRESS) as hub:
        hub.commits[name] = {commit: folder}
        yield hub


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(1500))


def pytest_runtest_logreport(report):
    """A run takes half an hour, so a failure is shown at once."""
    if report.failed:
        print(report.longreprtext, flush=True)
