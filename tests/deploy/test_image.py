"""The Dockerfile's steps, as far as they can be taken with no engine."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.observability.http import serve_http
from ctxstream.streams.observability.metrics import StreamMetrics
from tests.support.manifests import DOCKERFILE, ROOT


def test_the_files_that_are_copied_in_are_enough_to_build_the_package(tmp_path):
    copied = [name for line in re.findall(r"(?m)^COPY (?!--)(.*)", DOCKERFILE) for name in line.split()[:-1]]
    for name in copied:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)

    subprocess.run([sys.executable, "-m", "hatchling", "build", "--target", "wheel"], cwd=tmp_path, check=True)

    assert list(tmp_path.glob("dist/ctxstream-*.whl"))
    assert sorted(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())) == sorted(copied)


def test_the_user_is_a_number_that_kubernetes_can_tell_is_not_root():
    assert int(re.findall(r"(?m)^USER (\w+)", DOCKERFILE)[-1]) > 0


@pytest.mark.parametrize(("problem", "status"), [(None, 0), ("restoring", 1)])
async def test_the_health_check_follows_readiness(problem, status):
    _, *arguments = json.loads(re.search(r"HEALTHCHECK [^\[]*(\[.*)", DOCKERFILE)[1])

    with serve_http(ServiceConfig(http_port=0), StreamMetrics(), lambda: problem) as port:
        result = subprocess.run([sys.executable, *arguments], env={"CTXSTREAM_HTTP_PORT": str(port)})

    assert result.returncode == status
