import os
from pathlib import Path

import layertap
import pytest
from harness import FIXTURE, Expected, Server

_outcomes = {}


def pytest_addoption(parser):
    parser.addoption("--tap", help="a file for each test's outcome, which ./dev test counts")


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("LAYERTAP_")]:
        del os.environ[name]


def pytest_runtest_logreport(report):
    name = report.nodeid.rpartition("/")[2].replace(" ", "_")
    if report.failed:
        _outcomes[name] = f"not ok - {name}"
    elif report.skipped:
        _outcomes[name] = f"ok - {name} # SKIP {report.longrepr[2].removeprefix('Skipped: ')}"
    else:
        _outcomes.setdefault(name, f"ok - {name}")


def pytest_sessionfinish(session):
    if file := session.config.getoption("--tap"):
        Path(file).write_text("".join(f"{line}\n" for line in _outcomes.values()))


@pytest.fixture(scope="session")
def model():
    with layertap.serve(FIXTURE, device="cpu", threads=1) as served:
        yield served


@pytest.fixture(scope="session")
def expected():
    return Expected()


@pytest.fixture
def start():
    """Starts servers on loopback, and ends them with the test."""
    servers = []

    def start_one(*flags, **options):
        servers.append(Server(*flags, **options))
        return servers[-1]

    yield start_one
    for server in servers:
        server.kill()
