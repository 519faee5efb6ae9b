"""Declare the configuration file's sections. Top-level keys that are not named here are session settings."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from ctxstream.processors.settings.validation import StrictModel
from ctxstream.streams.config.kafka import KafkaConfig, Names, completed

DEFAULT_PORT, DEFAULT_CONSOLE_PORT = 8700, 8701
DAY_SECONDS = 24 * 3600
_BUILT_BY_WORKER = {"model", "messages", "system", "stream", "max_tokens", "max_completion_tokens"}
_BUILT_BY_PROBE = {*_BUILT_BY_WORKER, "input", "instructions", "tools", "n", "max_output_tokens"}


def user_cache() -> Path:
    """Return the folder for what ctxstream can make again, where no `data_dir` is given."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ctxstream"


def _check_url(url: str, where_the_key_goes: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[\s\x00-\x1f\x7f]", url):
        raise ValueError("expected a URL such as https://api.openai.com/v1")
    if "@" in parts.netloc:
        raise ValueError(f"put no credentials in the URL; {where_the_key_goes}")
    return url


def _check_base_url(url: str) -> str:
    _check_url(url, "each caller sends its own key")
    if urlsplit(url).query or urlsplit(url).fragment:
        raise ValueError("a base URL has no query; the caller's is passed on")
    return url.rstrip("/")


def _check_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("expected the name of an environment variable, not the key itself")
    return name


def _refusing(built: set[str], builder: str) -> AfterValidator:
    def check(params: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(built & params.keys()):
            raise ValueError(f"{', '.join(taken)} cannot be passed through, since {builder} builds that part")
        return params

    return AfterValidator(check)


_EndpointUrl = Annotated[str, AfterValidator(lambda url: _check_url(url, "name the key's variable in api_key_env"))]
BaseUrl = Annotated[str, AfterValidator(_check_base_url)]
CallerName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
VariableName = Annotated[str, AfterValidator(_check_variable_name)]
_NAME_FOR_STEP = BeforeValidator(lambda step: {"use": step} if isinstance(step, str) else step)
_NAME_FOR_DEFAULT = BeforeValidator(lambda one: {"default": one} if isinstance(one, str) else one, str | dict[str, str])


class EndpointConfig(StrictModel):
    api: Literal["openai", "openai_responses", "anthropic"] = "openai"
    """The API that the server speaks."""
    base_url: _EndpointUrl | None = None
    """As the provider's SDK takes it. If unset, the provider's own."""
    model: str = Field(min_length=1)
    """The model to call."""
    api_key_env: VariableName | None = None
    """The environment variable that holds the key."""
    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] = "max_completion_tokens"
    """The `openai` API's name for the cap on output."""
    max_attempts: int = Field(4, ge=1, le=100)
    """How often a call is tried."""


class SummarizerConfig(EndpointConfig):
    prompt: str | None = Field(None, pattern=r"\S")
    """Replaces the instructions. `{max_words}` and `{max_tokens}` give the summary's size."""
    request_params: Annotated[dict[str, JsonValue], _refusing(_BUILT_BY_WORKER, "ctxstream")] = {}
    """Further fields for each call."""
    max_output_tokens: int | None = Field(None, gt=0)
    """If unset, twice the summary's size, plus 2,048 or a larger thinking budget."""
    max_input_tokens: int | None = Field(None, gt=0)
    """Larger input is shrunk before it is sent."""
    overflow_stages: tuple[Annotated[float, Field(ge=0, le=1)], ...] = (0, 0.1, 0.2, 0.5, 1.0)
    """The shares of tool results to shorten, in turn, when input is too long."""

    deadline_seconds: float = Field(120, gt=0, le=DAY_SECONDS)
    """How long a session waits for a summary."""
    timeout_seconds: float | None = Field(None, gt=0)
    """Limits one call within that deadline."""
    backoff_seconds: float = Field(1, gt=0)
    """The first wait between attempts, which then doubles."""
    breaker_failures: int = Field(5, ge=1)
    """Failed calls in a row that open the circuit breaker."""
    breaker_seconds: float = Field(30, gt=0)
    """An open breaker lets one request through this often."""

    concurrency: int = Field(16, ge=1)
    """Requests in progress, for all workers together."""
    tokens_per_minute: int | None = Field(None, gt=0)
    """Caps input plus output, for all workers together."""
    tokens_per_day: int | None = Field(None, ge=0)
    """The same for each UTC day."""
    input_price: float | None = Field(None, ge=0)
    """US dollars for a million tokens. If unset, from the table of models."""
    output_price: float | None = Field(None, ge=0)
    """The same for output."""

    cache_seconds: float = Field(DAY_SECONDS, ge=0)
    """How long answers are cached. Zero turns the cache off."""
    cache_bytes: int = Field(64 * 2**20, ge=0)
    """The size of each worker's cache."""

    @property
    def thinking_budget(self) -> int:
        thinking = self.request_params.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        return budget if isinstance(budget, int) else 0


class ProbeConfig(EndpointConfig):
    request_params: Annotated[dict[str, JsonValue], _refusing(_BUILT_BY_PROBE, "the probe")] = {}
    """Fields for each call, which win over the request's own."""
    max_output_tokens: int = Field(2048, gt=0)
    """Caps an answer, reasoning included."""
    context_window: int | None = Field(None, gt=0)
    """Decides which whole histories fit. If unset, from the table of models."""
    question_suffix: str = "Answer in a few words."
    """Follows each question, since long answers score low."""

    max_total_tokens: int = Field(1_000_000, ge=0)
    """Caps one run's input plus output."""
    concurrency: int = Field(4, ge=1)
    """Calls in progress."""
    timeout_seconds: float = Field(120, gt=0)
    """Limits one call."""


class Upstreams(StrictModel):
    """The base URL that the provider's SDK would otherwise use."""

    openai: BaseUrl | None = None
    anthropic: BaseUrl | None = None
    gemini: BaseUrl | None = None


class GatewayConfig(StrictModel):
    upstreams: Upstreams = Upstreams()
    mode: Literal["manage", "observe"] = "manage"
    """Whether requests are edited, or only recorded."""
    token_env: Annotated[dict[CallerName, VariableName], _NAME_FOR_DEFAULT] = {}
    """Each caller's token variable. A lone name is for the caller `default`."""
    profiles: dict[CallerName, str] = {}
    """Each caller's profile."""
    allow_anonymous: bool = False
    """Serve anyone who reaches the port, if no token is configured."""
    deadline_seconds: float = Field(5, gt=0)
    """How long a call waits for Kafka and the workers."""
    max_body_bytes: int = Field(128 * 2**20, ge=1024)
    """A body over this or a third of `max_memory_bytes`, after decompression, gets 413."""
    max_memory_bytes: int = Field(384 * 2**20, ge=2**20)
    """Memory for all calls together."""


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

    processors: tuple[Annotated[ProcessorRef, _NAME_FOR_STEP], ...]
    """The steps, in order. A bare string stands for `use`."""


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

    @property
    def names(self) -> Names:
        topics = completed("topics", self.kafka.topics, self.prefix)
        groups = completed("groups", self.kafka.groups, self.prefix)
        return Names(**topics, process_group=groups["process"], summarize_group=groups["summarize"])

    def summarizer_for(self, profile: str | None) -> SummarizerConfig | None:
        """Return the profile's own summarizer, or else the default one."""
        chosen = self.profiles.get(profile) if profile else None
        return (chosen and chosen.summarizer) or self.summarizer

    def summarizers(self) -> list[tuple[str | None, str, SummarizerConfig]]:
        """List the summarizers' tables, each after its profile, if it has one, and its name in the file."""
        default = (None, "summarizer", self.summarizer)
        own = [(name, f"profiles.{name}.summarizer", profile.summarizer) for name, profile in self.profiles.items()]
        return [(profile, place, table) for profile, place, table in (default, *own) if table]
