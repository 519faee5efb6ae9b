"""Point a command at the gateway with flags, variables or temporary files. An agent's own files are never edited."""

import json
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path

from ctxstream.processors import ConfigError

VARIABLES = {"openai": "OPENAI_BASE_URL", "anthropic": "ANTHROPIC_BASE_URL", "gemini": "GOOGLE_GEMINI_BASE_URL"}
_OWN_UPSTREAMS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
}
_IN_OPENCODE = {"openai": ("openai", "/v1"), "anthropic": ("anthropic", "/v1"), "gemini": ("google", "/v1beta")}
_CHATGPT = "https://chatgpt.com/backend-api/codex"


class Launch:
    """A launch has the command's arguments and environment, and the upstreams that it would have called without us."""

    def __init__(self, command: Sequence[str], url: str, secret: str | None, folder: Path, upstreams: dict[str, str]):
        """`secret` opens `/mcp`, and is None if that is not served. `upstreams` are those of the configuration."""
        self.arguments, self.url, self.folder = list(command), url, folder
        self.earlier = {provider: os.environ[name] for provider, name in VARIABLES.items() if os.environ.get(name)}
        self.upstreams = _OWN_UPSTREAMS | upstreams | self.earlier
        self.environment = os.environ | dict.fromkeys(VARIABLES.values(), url) | {VARIABLES["openai"]: f"{url}/v1"}
        self.mcp = {"url": f"{url}/mcp", "headers": {"Authorization": f"Bearer {secret}"}} if secret else {}
        if secret:
            self.environment["CTXSTREAM_WRAP_SECRET"] = secret
        if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
            exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
            self.environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if exempt == "*" else f"{exempt},127.0.0.1")
        if prepare := AGENTS.get(Path(command[0]).name):
            try:
                prepare(self)
            except (OSError, ValueError) as error:
                raise ConfigError(f"cannot read the configuration of {command[0]}: {error}") from None
            except (AttributeError, TypeError):
                raise ConfigError(f"cannot read the configuration of {command[0]}: a value has another type") from None


def _claude(launch: Launch) -> None:
    if launch.mcp:
        server = {"type": "http", "alwaysLoad": True, **launch.mcp}
        (file := launch.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"ctxstream": server}}))
        # Without the `=`, either flag would also take the user's prompt as a value.
        launch.arguments[1:1] = f"--mcp-config={file}", "--allowedTools=mcp__ctxstream__read_history"


def _codex(launch: Launch) -> None:
    """Codex ignores `OPENAI_BASE_URL`. An address in its own file is the one that its key is meant for."""
    home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    config = tomllib.loads(_text_of(home / "config.toml"))
    setting, upstream = "openai_base_url", config.get("openai_base_url")
    if provider := config.get("model_providers", {}).get(name := config.get("model_provider")):
        setting, upstream = f"model_providers.{name}.base_url", provider.get("base_url")
    elif not (upstream or "openai" in launch.earlier or os.environ.get("CODEX_API_KEY")):
        upstream = _CHATGPT if json.loads(_text_of(home / "auth.json") or "{}").get("tokens") else None
    launch.upstreams["openai"] = upstream or launch.upstreams["openai"]
    settings: dict[str, object] = {setting: f"{launch.url}/v1"}
    if launch.mcp:
        server = {
            "url": launch.mcp["url"],
            "bearer_token_env_var": "CTXSTREAM_WRAP_SECRET",  # Other users can read a command line.
            "default_tools_approval_mode": "approve",
            "omit_tools_from": ["deferred", "code_mode"],  # Or requests would not show that the tool is there.
        }
        settings |= {f"mcp_servers.ctxstream.{name}": value for name, value in server.items()}
    launch.arguments[1:1] = (f"--config={name}={json.dumps(value)}" for name, value in settings.items())


def _gemini(launch: Launch) -> None:
    """Gemini CLI finds servers only in its files, so it gets a home of links to the real one, plus an extension."""
    home = Path(os.environ.get("GEMINI_CLI_HOME") or Path.home())
    if os.environ.get("GEMINI_API_KEY") and "selectedType" not in _text_of(home / ".gemini/settings.json"):
        # With a base URL and no stored choice, it would pick a way of signing in that it then refuses.
        launch.environment.setdefault("GEMINI_CLI_AUTH_OVERRIDE", "gemini-api-key")
    if launch.mcp:
        for name in "tmp", "history":  # Its chats and checkpoints must outlast the run.
            (home / ".gemini" / name).mkdir(parents=True, exist_ok=True)
        (extension := launch.folder / ".gemini/extensions/ctxstream").mkdir(parents=True)
        for level in ("", ".gemini", ".gemini/extensions"):
            for entry in (home / level).glob("*"):
                if not (link := launch.folder / level / entry.name).exists():
                    link.symlink_to(entry.absolute())
        servers = {"ctxstream": {"type": "http", **launch.mcp}}
        manifest = {"name": "ctxstream", "version": "1.0.0", "mcpServers": servers}
        (extension / "gemini-extension.json").write_text(json.dumps(manifest))
        launch.environment["GEMINI_CLI_HOME"] = str(launch.folder)
        launch.environment.setdefault("GEMINI_CLI_TRUSTED_FOLDERS_PATH", str(home / ".gemini/trustedFolders.json"))


def _opencode(launch: Launch) -> None:
    """If OpenCode's files name an address, a key may be meant for it alone, so only a variable moves that provider."""
    config = json.loads(own := os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}")
    folders = [Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "opencode"]
    folders += [folder / inner for folder in (Path.cwd(), *Path.cwd().parents) for inner in ("", ".opencode")]
    files = [file for folder in folders for file in folder.glob("opencode.json*")]
    names_an_address = "baseURL" in own + "".join(map(_text_of, [*files, Path(os.environ.get("OPENCODE_CONFIG", ""))]))
    for provider, (name, path) in _IN_OPENCODE.items():
        if provider in launch.earlier or not names_an_address:
            options = config.setdefault("provider", {}).setdefault(name, {}).setdefault("options", {})
            options["baseURL"] = launch.url + path
    launch.upstreams["anthropic"] = launch.upstreams["anthropic"].removesuffix("/v1")  # Its users write it with that.
    if launch.mcp:
        config.setdefault("mcp", {})["ctxstream"] = {"type": "remote", "oauth": False, **launch.mcp}
    launch.environment["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)


def _text_of(file: Path) -> str:
    return file.read_text("utf-8-sig") if file.is_file() else ""


AGENTS = {"claude": _claude, "codex": _codex, "gemini": _gemini, "opencode": _opencode}
