import subprocess
import sys
import textwrap
import time
from pathlib import Path

import cloudpickle
import pytest

import xce


@pytest.fixture(scope="module")
def cluster():
    with xce.LocalCluster(cpus=2, mem="4G") as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, request):
    # The tests' functions then travel as those of a script or a notebook do.
    cloudpickle.register_pickle_by_value(request.module)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def client(cluster):
    return xce.Client(cluster.access)


@pytest.fixture
def pool(client):
    executor = xce.Executor(client)
    yield executor
    executor.terminate()


def until(condition):
    while not (value := condition()):
        time.sleep(0.01)
    return value


def gated(name, value=None):
    """Says that it has started, and returns once the file `name` exists."""
    Path(f"{name}.started").touch()
    until(Path(name).exists)
    return value


def started(name):
    until(Path(f"{name}.started").exists)


def program(source, **options):
    Path("program.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "program.py"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def output_of(source):
    process = program(source)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output
