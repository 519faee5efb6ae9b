"""Declares the configuration file's sections. Top-level keys that are not named here are session settings."""

from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator

from ctxstream.processors.settings.validation import StrictModel
from ctxstream.streams.config.kafka import KafkaConfig
from ctxstream.streams.config.llm import ProbeConfig, SummarizerConfig, VariableName, check_url

DEFAULT_PORT, DEFAULT_CONSOLE_PORT = 8700, 8701
CallerName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]

DAY_SECONDS = 24 * 3600


def _check_base_url(url: str) -> str:
    check_url(url, "each caller sends its own key")
    if urlsplit(url).query or urlsplit(url).fragment:
        raise ValueError("a base URL has no query; the caller's is passed on")
    return url.rstrip("/")


BaseUrl = Annotated[str, AfterValidator(_check_base_url)]


class Upstreams(StrictModel):
    """The base URL that the provider's SDK would otherwise use."""

    openai: BaseUrl | None = None
    anthropic: BaseUrl | None = None
    gemini: BaseUrl | None = None


class GatewayConfig(StrictModel):
    upstreams: Upstreams = Upstreams()
    mode: Literal["manage", "observe"] = "manage"
    """Whether requests are edited, or only recorded."""
    token_env: dict[CallerName, VariableName] = {}
    """Each caller's token variable. A lone name is for the caller `default`."""
    profiles: dict[CallerName, str] = {}
    """Each caller's profile."""
    allow_anonymous: bool = False
    """Serve anyone who reaches the port, if no token is configured."""
    deadline_seconds: float = Field(5, gt=0)
    """How long a call waits for Kafka and the workers."""
    max_body_bytes: int = Field(128 * 2**20, ge=1024)
    """A larger body, after decompression, gets 413."""
    max_memory_bytes: int = Field(384 * 2**20, ge=2**20)
    """Memory for all calls together."""

    @field_validator("token_env", mode="before", json_schema_input_type=str | dict[str, str])
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"default": value} if isinstance(value, str) else value


class WorkerConfig(StrictModel):
    cache_bytes: int = Field(384 * 2**20, ge=0)
    """Memory for recently used sessions, each counted as at least 64 KiB."""
    store_bytes: int = Field(48 * 2**20, ge=8 * 2**20)
    """Memory for RocksDB's cache and write buffers."""
    in_flight_bytes: int = Field(16 * 2**20, ge=2**16)
    """Intake pauses while this much input or unacknowledged output waits."""
    concurrent_sessions: int = Field(256, ge=1)
    """How many sessions may be in the middle of a turn."""
    stuck_seconds: float = Field(10, ge=1, le=3600)
    """A turn that blocks the worker this long is set aside."""
    sandbox_bytes: int | None = Field(None, ge=2**28)
    """The most memory for a sandbox."""
    session_timeout_seconds: float = Field(6, ge=2, le=300)
    """How long a silent worker keeps its partitions. Brokers usually refuse less than 6."""


class WindowConfig(StrictModel):
    """Limits how much history a session keeps, and for how long."""

    idle_seconds: float = Field(7 * DAY_SECONDS, gt=0)
    """A session expires after this long without an applied turn."""
    max_messages: int = Field(10_000, ge=4)
    """The most messages that a session stores."""
    max_bytes: int = Field(16 * 2**20, ge=1024, le=16 * 2**20)
    """The most bytes that a session stores."""
    ended_seconds: float = Field(30 * DAY_SECONDS, gt=0)
    """How long a forgotten session, or an expired one whose sender resends its history, is remembered."""
    expired_seconds: float | None = Field(None, gt=0)
    """The same for other expired sessions. If unset, until `forget`."""


class Profile(StrictModel):
    """Names a set of session settings, which a session chooses with `profile`."""

    settings: dict[str, Any] = {}
    """These are written directly in the profile's table."""
    locked: tuple[str, ...] = ()
    """Settings that its sessions may not change."""
    share: float = Field(0, ge=0, le=1, strict=True)
    """The share of sessions that it takes as a canary."""
    summarizer: SummarizerConfig | None = None
    """A `[summarizer]` table of its own."""


class ProcessorRef(StrictModel):
    """Describes one step of a pipeline. A bare string stands for `use`."""

    use: str
    """A built-in processor or pipeline, an entry point, or `module:Class`."""
    options: dict[str, Any] = {}
    """Keyword arguments for the constructor."""
    before: str | None = None
    """An earlier step to go in front of."""
    name: str | None = None
    """Replaces the class's name in traces and metrics."""
    on_error: Literal["fail", "skip"] | None = None
    """Whether an exception fails the turn, as by default, or skips the step."""
    timeout: float | None = Field(None, gt=0)
    """Seconds for an async processor, by default 5."""


class PipelineConfig(StrictModel):
    """Names a list of processors, which a session chooses with `pipeline`."""

    processors: tuple[ProcessorRef, ...]
    """The steps, in order. A bare string stands for `use`."""

    @field_validator("processors", mode="before")
    @classmethod
    def _expand_shorthand(cls, steps: Any) -> Any:
        if not isinstance(steps, list):
            return steps
        return [{"use": step} if isinstance(step, str) else step for step in steps]


class ServiceConfig(StrictModel):
    """Holds the settings that belong to the operator. A turn can set none of them."""

    brokers: str = "127.0.0.1:9092"
    """Bootstrap servers, separated by commas."""
    prefix: str = Field("ctx", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    """Starts the names of topics and consumer groups."""
    data_dir: Path | None = None
    """The folder for a worker's state or cache."""
    http_host: str = "127.0.0.1"
    """The address that HTTP listens on."""
    http_port: int | None = Field(None, ge=0, le=65535)
    """If unset, the gateway takes 8700, the console 8701, and workers serve no HTTP."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level that is logged."""

    kafka: KafkaConfig = KafkaConfig()
    worker: WorkerConfig = WorkerConfig()
    gateway: GatewayConfig = GatewayConfig()
    window: WindowConfig = WindowConfig()
    summarizer: SummarizerConfig | None = None
    probe: ProbeConfig | None = None
    locked: tuple[str, ...] = ()
    """Settings that no turn may change."""
    profiles: dict[str, Profile] = {}
    pipelines: dict[str, PipelineConfig] = {}

    def summarizer_for(self, profile: str | None) -> SummarizerConfig | None:
        """Return the profile's own summarizer, or else the default one."""
        chosen = self.profiles.get(profile) if profile else None
        return (chosen and chosen.summarizer) or self.summarizer

    def summarizers(self) -> list[tuple[str | None, str, SummarizerConfig]]:
        """List the summarizers' tables, each after its profile, if it has one, and its name in the file."""
        default = (None, "summarizer", self.summarizer)
        own = [(name, f"profiles.{name}.summarizer", profile.summarizer) for name, profile in self.profiles.items()]
        return [(profile, place, table) for profile, place, table in (default, *own) if table]
