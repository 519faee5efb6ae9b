"""Headroom's proxy, from an environment of its own, with telemetry and every other way out switched off."""

import hashlib
import lzma
import os
from importlib.resources import files
from pathlib import Path

import httpx

from benchmarks.speed.measuring import require
from ctxstream.streams.local.child import Child, free_port
from tests.support.waiting import wait_until

_QUIET = {
    **dict.fromkeys(("HEADROOM_OFFLINE", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "HEADROOM_SKIP_UPSTREAM_CHECK"), "1"),
    **dict.fromkeys(("HEADROOM_TELEMETRY", "HEADROOM_BEACON", "HEADROOM_UPDATE_CHECK"), "off"),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
_UPSTREAMS = ("openai", "anthropic", "gemini", "cloudcode", "vertex")


class Headroom(Child):
    """With its default settings, but for the rate limits. `HEADROOM` names the program."""

    def __init__(self, folder: Path, upstream: str) -> None:
        program, port = Path(os.environ.get("HEADROOM", ".venv-headroom/bin/headroom")), free_port()
        require(program.is_file(), f"{program} is missing; `make bench` installs it")
        self.url = f"http://127.0.0.1:{port}"
        options = [f"--port={port}", "--no-telemetry", "--no-subscription-tracking", "--rpm=1000000", f"--tpm={10**12}"]
        options += [f"--{name}-api-url={upstream}" for name in _UPSTREAMS]
        env = _QUIET | {"HOME": str(folder), "PATH": os.defpath, "TIKTOKEN_CACHE_DIR": str(_vocabularies(folder))}
        super().__init__([str(program.absolute()), "proxy", *options], folder / "headroom.log", env)

    def wait_ready(self) -> None:
        wait_until(self._is_ready, "Headroom to start")

    def _is_ready(self) -> bool:
        require(self.running, f"Headroom has exited: {self.output()[-500:]}")
        try:
            return httpx.get(f"{self.url}/livez", trust_env=False).is_success
        except httpx.TransportError:
            return False


def _vocabularies(folder: Path) -> Path:
    """Where tiktoken looks before it would download them. It names each by a hash of its address."""
    (cache := folder / "tiktoken").mkdir()
    for name in ("o200k_base", "cl100k_base"):
        address = f"https://openaipublic.blob.core.windows.net/encodings/{name}.tiktoken"
        packed = (files("ctxstream.processors.tokens") / f"vocab/{name}.tiktoken.xz").read_bytes()
        (cache / hashlib.sha1(address.encode()).hexdigest()).write_bytes(lzma.decompress(packed))
    return cache
