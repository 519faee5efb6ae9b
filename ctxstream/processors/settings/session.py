"""The settings of one session: the same model for the library, the configuration file and turns."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, field_validator, model_validator

from ctxstream.processors.errors import ConfigError
from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME
from ctxstream.processors.messages.json_text import FrozenDict
from ctxstream.processors.messages.sdk_objects import plain
from ctxstream.processors.settings.known_models import ModelEntry, look_up
from ctxstream.processors.settings.texts import Texts
from ctxstream.processors.settings.tools import ToolManifest, read_tools
from ctxstream.processors.settings.validation import Count, Positive, Share, StrictModel, describe, frozen

DEFAULT_THRESHOLD = 0.8
_UNKNOWN_MODEL_TOKENS = 100_000
Target = Literal["openai", "openai_responses", "anthropic", "gemini", "bedrock"]
PersonalKind = Literal["email", "phone", "card", "iban", "ssn"]
_BUILT_BY_TARGET = {
    "openai_responses": {"input", "previous_response_id", "conversation"},
    "gemini": {"contents", "systemInstruction", "system_instruction", "cachedContent", "cached_content"},
    "anthropic": {"thread"},
    "bedrock": {"modelId"},
}
_ALWAYS_BUILT = {"model", "messages", "system", "tools"}
_DEFAULT_MODELS = {
    "openai": "gpt-5.4",
    "openai_responses": "gpt-6.2-sol",
    "anthropic": "claude-sonnet-5-5",
    "gemini": "gemini-3.8-flash",
    "bedrock": "global.anthropic.claude-sonnet-5-5",
}
"""For each target, a model that has no shutdown date and can call tools there."""
Purpose = Literal["instructions", "words", "notice", "delegation", "plan", "change", "view", "output", "answer"]
_Text = Annotated[str, Field(min_length=1, max_length=200)]


class Conventions(StrictModel):
    """What a session adds to the built-in table, or overrides in it."""

    tools: dict[_Text, Purpose] = {}
    """The purpose of each tool's calls and results, for compaction."""
    marks: dict[_Text, Purpose] = Field({}, max_length=100)
    """The purpose of a user message or result, by its first characters."""
    instruction_files: tuple[_Text, ...] = Field((), max_length=100)
    """Names of files that hold standing instructions."""


BUILT_IN = Conventions(
    tools={
        **dict.fromkeys(("Skill", "skill", "activate_skill", "tool_search"), "instructions"),
        **dict.fromkeys(("AskUserQuestion", "ask_user", "question", "request_user_input"), "words"),
        **dict.fromkeys(("Agent", "Task", "task", "invoke_agent", "spawn_agent"), "delegation"),
        **dict.fromkeys(("TaskCreate", "ExitPlanMode", "exit_plan_mode"), "plan"),
    },
    marks={
        "Base directory for this skill:": "instructions",
        "# AGENTS.md instructions": "instructions",
        "<skill>": "instructions",
        "<skill_content": "instructions",
        "<activated_skill": "instructions",
        "<skills_instructions>": "instructions",
        "<user_instructions>": "instructions",
        "<system-reminder>\nThe following skills": "instructions",
        "<system-reminder>\nThe following deferred tools": "instructions",
        "<command-args>": "words",
        "User has answered": "words",
        "The user doesn't want to proceed": "words",
        "[Request interrupted": "notice",
        "Caveat: The messages below": "notice",
        "Tool loaded.": "notice",
        "<task-notification>": "delegation",
        "<subagent_notification>": "delegation",
        "Task #": "plan",
        "<returncode>": "output",
    },
    instruction_files=("AGENTS.md", "AGENTS.override.md", "CLAUDE.md", "CLAUDE.local.md", "GEMINI.md", "SKILL.md"),
)
"""The habits of well-known clients, which the structure of a message does not reveal."""


class Retention(StrictModel):
    """Which old tool results are cleared at the threshold. A bare string stands for `type`."""

    type: Literal["keep_all", "progressive", "remove_after_turns"] = "progressive"
    """Which old results compaction clears."""
    turns: Positive = 3
    """With `remove_after_turns`, the results of this many latest user turns stay."""
    exempt_tools: tuple[str, ...] = ()
    """Tools whose newest results compaction keeps."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"type": value}
        if isinstance(value, dict) and "turns" in value:
            return {"type": "remove_after_turns", **value}
        return value


class SessionConfig(StrictModel):
    """A session's settings. Processors get a copy that is read-only at every depth."""

    profile: str | None = None
    """A profile from the configuration file."""
    pipeline: str = "default"
    """`default`, `lobechat`, or one from the configuration file."""

    model: str = Field(_DEFAULT_MODELS["openai"], min_length=1, max_length=256)
    """The model that requests are for."""
    target: Target = "openai"
    """The model API that requests are written for."""
    max_context_tokens: Positive = _UNKNOWN_MODEL_TOKENS
    """The budget for a request's input, tools included. Provider compaction and `repair = false` may exceed it."""
    unknown_model_tokens: Positive = _UNKNOWN_MODEL_TOKENS
    """The default budget for a model whose context window is unknown."""
    max_output_tokens: Positive | None = None
    """The request's cap on output. Anthropic gets 4096 if it is unset."""
    request_params: dict[str, Any] = {}
    """Further fields for the request."""
    token_safety_factor: float | None = Field(None, ge=1, le=10)
    """Multiplies counts of text, in place of the model's own factor."""
    tokenizer: str | None = Field(None, min_length=1)
    """A tiktoken encoding, or the path of a `tokenizer.json` (operator only)."""
    models: dict[str, ModelEntry] = {}
    """Additions and corrections to the table of models (operator only)."""
    cache_breakpoints: bool = True
    """Mark Anthropic and Bedrock requests for prompt caching."""
    repair: bool = True
    """Mend what the provider would refuse. The proxy turns this off."""
    supports_tools: bool | None = None
    """Overrides whether the model takes tools."""
    supports_vision: bool | None = None
    """Overrides whether the model takes images."""
    supports_video: bool | None = None
    """If unset, videos go only to Gemini, or to the format that they came in."""

    context_compression_threshold: Share = DEFAULT_THRESHOLD
    """The threshold: the share of the budget at which compaction may start."""
    enable_ai_summary: bool = True
    """Use the summarizer, if one is configured."""
    summary_max_tokens: Positive | None = None
    """Caps the summary, whose size otherwise follows the budget."""
    compact_from_tokens: Positive | None = None
    """Compact old history from this size on, while new messages may fill the budget."""
    compact_when_idle: bool = True
    """Clear stale tool results when the provider's cache has expired anyway."""
    conventions: Conventions = Conventions()
    tool_response_retention_strategy: Retention = Retention()
    max_turns: Positive | None = None
    """Summarize all but this many user turns."""
    history_count: Count | None = None
    """Summarize all but this many messages."""
    enable_history_count: bool = True
    """Apply `history_count`."""
    recall: bool = False
    """Quote compacted messages that match the question."""
    recall_share: Share = 0.2
    """The largest share of the budget for recalled text."""
    history_tool: bool = False
    """Offer the model the tool `read_history`."""
    history_tool_name: str | None = Field(None, min_length=1, max_length=256)
    """The caller's own name for `read_history`, which the proxy sets."""

    system_prompt: str | None = None
    """Used unless the history opens with a system message."""
    enforce_system_prompt: bool = False
    """Always put `system_prompt` first. Locking that setting turns this on."""
    tools: Annotated[list[dict[str, Any]] | None, BeforeValidator(plain)] = None
    """Tool definitions, in any target's format."""
    inbox_guide: str = ""
    """Added to the system prompt for a welcome question."""
    is_welcome_question: bool = False
    """Marks a welcome question."""
    enabled_tools: tuple[str, ...] = ()
    """The manifests that the system prompt describes."""
    tool_system_role: str | None = None
    """Replaces the description of the enabled tools."""
    tool_manifests: tuple[ToolManifest, ...] = ()
    """Groups of functions, each with an identifier."""
    history_summary: str | None = None
    """A summary of your own, placed after the system prompt."""
    history_summary_format: str | None = None
    """Wraps `history_summary`, which fills its `{summary}` slot."""

    input_template: str | None = None
    """Wraps each user message, which fills its `{{text}}` slot."""
    variables: dict[str, str | bool | int | float] = {}
    """Values for `{{name}}` in prompts and templates."""
    variable_depth: int = Field(2, ge=0, le=8)
    """How many times variables are expanded."""
    timezone: str = "UTC"
    """The IANA time zone of time variables."""
    locale: str = "en-US"
    """The locale of dates and phone numbers."""
    file_context: bool | None = None
    """List attached files and their text. If unset, only `lobechat` does not."""
    include_file_url: bool = True
    """Include the attached files' URLs."""
    redact: bool = False
    """Mask keys, tokens and passwords."""
    redact_personal: tuple[PersonalKind, ...] = ()
    """Kinds of personal data to mask."""
    redact_patterns: tuple[str, ...] = ()
    """Regular expressions to mask (operator only)."""

    texts: Texts = Texts()
    """Replaces wording that ctxstream adds. `ctxstream schema settings` lists the keys."""
    plugin_options: dict[str, Any] = {}
    """A free table for plugins."""
    include_context_trace: bool = False
    """Add `trace` to replies: what each processor did, with token counts."""

    @classmethod
    def parse(cls, values: "Mapping[str, Any] | SessionConfig | None", under: str = "") -> "SessionConfig":
        """Validate settings, raising `ConfigError` with every problem."""
        try:
            return values if isinstance(values, SessionConfig) else cls.model_validate(values or {})
        except ValidationError as error:
            raise ConfigError(*describe(error, cls, under)) from None

    @property
    def has_budget(self) -> bool:
        """Say whether `max_context_tokens` was set, rather than taken from the model."""
        return "max_context_tokens" in self.model_fields_set

    @property
    def message_limit(self) -> int | None:
        """Return `history_count`, or None if it is switched off."""
        return self.history_count if self.enable_history_count else None

    @property
    def answered_tools(self) -> tuple[str, ...]:
        """Name the tools whose calls ctxstream answers itself."""
        return (HISTORY_TOOL_NAME,) if self.history_tool else ()

    @model_validator(mode="before")
    @classmethod
    def _default_model(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and str(values.get("target")) in _DEFAULT_MODELS:
            return {"model": _DEFAULT_MODELS[values["target"]], **values}
        return values

    @model_validator(mode="after")
    def _default_budget(self) -> Self:
        if not self.has_budget:
            model = look_up(self.model, self.models)
            limit = model.max_input_tokens or model.context_window or self.unknown_model_tokens
            vars(self)["max_context_tokens"] = limit  # This leaves it out of `model_fields_set`.
        return self

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]] | None, info: ValidationInfo) -> list[dict[str, Any]] | None:
        read_tools(tools or (), info.data.get("target", ""))
        return tools

    @field_validator("request_params")
    @classmethod
    def _check_request_params(cls, params: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        target, names = info.data.get("target", ""), set(params)
        if isinstance(nested := params.get({"gemini": "config", "bedrock": "toolConfig"}.get(target, "")), dict):
            names |= nested.keys()
        if taken := sorted(names & (_ALWAYS_BUILT | _BUILT_BY_TARGET.get(target, set()))):
            raise ValueError(f"{', '.join(taken)} cannot be passed through, since ctxstream builds that part")
        return params

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, OSError, ValueError):
            raise ValueError("not an IANA time zone such as Europe/Lisbon") from None
        return name

    @field_validator("redact_patterns")
    @classmethod
    def _check_patterns(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for index, pattern in enumerate(patterns):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"pattern {index} is not a regular expression: {error}") from None
        return patterns

    @model_validator(mode="after")
    def _check_history_settings(self) -> Self:
        if self.history_tool and HISTORY_TOOL_NAME in (tool.name for tool in read_tools(self.tools or (), self.target)):
            raise ValueError(f"history_tool: the session has its own tool named {HISTORY_TOOL_NAME}; rename that one")
        if self.history_summary_format and "{summary}" not in self.history_summary_format:
            raise ValueError("history_summary_format: has no {summary} slot")
        return self


def read_only(settings: SessionConfig) -> SessionConfig:
    """Return equal settings that no plugin can change, at any depth. The caller's own stay as they are."""
    return settings if isinstance(settings.request_params, FrozenDict) else frozen(settings)
