"""The files in `deploy`, as their tools read them."""

import json
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
IMAGE_ENVIRONMENT = dict(re.findall(r"(CTXSTREAM_\w+)=(\S+)", DOCKERFILE))


@cache
def kustomized(folder):
    if not shutil.which("kubectl"):
        pytest.skip("needs kubectl")
    return list(yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", DEPLOY / "kubernetes" / folder])))


def of_kind(folder, kind):
    return {each["metadata"]["name"]: each for each in kustomized(folder) if each["kind"] == kind}


@cache
def composed():
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]) and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            return json.loads(
                subprocess.check_output([*command, "-f", DEPLOY / "compose.yaml", "config", "--format=json"])
            )
    pytest.skip("needs Docker Compose")
