"""Checks on data that is not part of the project. CTXSTREAM_CHECK_DATA names a folder with cases/ and corpus/."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    return Path(os.environ["CTXSTREAM_CHECK_DATA"])


@pytest.fixture(scope="session")
def lines(data):
    return lambda name: [json.loads(line) for line in (data / name).read_bytes().split(b"\n") if line]


@pytest.fixture(scope="session")
def ctxstream():
    def run(*words, status=0):
        done = subprocess.run([sys.executable, "-m", "ctxstream", *map(str, words)], capture_output=True, timeout=900)
        assert done.returncode == status, (done.stdout[-2000:], done.stderr[-2000:])
        return done.stdout

    return run
