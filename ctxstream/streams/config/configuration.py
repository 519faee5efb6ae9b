"""Validate a configuration, and resolve the settings that it gives each turn."""

import hashlib
from collections.abc import Container, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from pydantic import ValidationError

from ctxstream.processors import ConfigError, SessionConfig
from ctxstream.processors.messages.json_text import JsonError, canonical, checked_dumps, dumps, loads
from ctxstream.processors.settings.session import read_only
from ctxstream.processors.settings.validation import describe, did_you_mean
from ctxstream.streams.config.service import Profile, ServiceConfig
from ctxstream.streams.config.sources import ConfigSources
from ctxstream.streams.records.wire import caller_of

if TYPE_CHECKING:
    from ctxstream.processors import ContextEngine

BUILT_IN_PIPELINES = ("default", "lobechat")
OPERATOR_ONLY = {*ServiceConfig.model_fields, "redact_patterns", "tokenizer", "models"}
_SETTINGS = SessionConfig.model_fields.keys()
_NO_PROFILE = Profile()


class Configuration:
    """A configuration never changes. To reload one, call `Configuration.load(old.sources)` and use the result."""

    def __init__(self, values: Mapping[str, Any] | None = None, sources: ConfigSources | None = None) -> None:
        """`values` has the shape of the TOML file. Raises `ConfigError` with every problem in it."""
        self.values = dict(values or {})
        self.sources = sources
        self._defaults, operator = _split(self.values, ServiceConfig.model_fields)
        if isinstance(operator.get("profiles"), dict):
            operator["profiles"] = {name: _gather_settings(table) for name, table in operator["profiles"].items()}
        self._resolved: WeakValueDictionary[tuple[bytes, bytes, str | None], SessionConfig] = WeakValueDictionary()
        """The cache is weak, so that a session's prompt leaves memory with the session."""
        self.service, problems = _sound_sections(operator)
        by_name = sorted(self.service.profiles.items())
        self._shares = {name: profile.share for name, profile in by_name if "share" in profile.model_fields_set}
        """These are the canaries. One whose share is given as 0 keeps its place among them."""
        problems += sources.misspellings(self.values) if sources else ()
        if problems := problems + self._problems():
            raise ConfigError(*problems)
        self._kept_resolved = self.settings()  # This reference keeps the defaults in the weak cache.

    @classmethod
    def load(cls, sources: ConfigSources) -> "Configuration":
        return cls(sources.read(), sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return Configuration, (self.values, self.sources)

    @cached_property
    def engines(self) -> "Mapping[str, ContextEngine]":
        """Return the pipelines by name. The first use loads the plugins and tokenizers, and may raise `ConfigError`."""
        from ctxstream.streams.config.pipelines import build_engines  # Clients need no engine.

        engines = build_engines(self.service.pipelines)
        self.load_tokenizers()
        return engines

    def load_tokenizers(self) -> None:
        """Raises `ConfigError` now for a tokenizer that a turn would fail to load."""
        from ctxstream.processors.tokens.counter import load_tokenizer

        for settings in self.profiles().values():
            for name in filter(None, {settings.tokenizer, *(entry.tokenizer for entry in settings.models.values())}):
                load_tokenizer(name)

    def profiles(self) -> dict[str | None, SessionConfig]:
        """Return a new session's settings under each profile. The key None stands for choosing no profile."""
        return {name: self._resolve(b"{}", b"{}", name) for name in (None, *self.service.profiles)}

    @cached_property
    def digest(self) -> str:
        """Hash everything that can change a reply, and no endpoint, credential or topic."""
        service = self.service
        shaping = {
            "settings": self.settings().model_dump(mode="json", exclude_defaults=True),
            **service.model_dump(mode="json", include={"window", "locked", "pipelines"}, exclude_defaults=True),
            "profiles": {name: [profile.settings, profile.locked] for name, profile in service.profiles.items()},
            "llm": {
                name or "": summarizer.deadline_seconds
                for name in (None, *service.profiles)
                if (summarizer := service.summarizer_for(name))
            },
        }
        if self._shares:
            shaping["shares"] = self._shares
        if service.gateway.profiles:
            shaping["callers"] = service.gateway.profiles
        return hashlib.sha256(canonical(shaping)).hexdigest()[:8]

    def settings(
        self, session: bytes = b"{}", overrides: Mapping[str, Any] | None = None, session_id: str | None = None
    ) -> SessionConfig:
        """Merge the defaults, the file, the profile, a session's settings (as JSON) and overrides, in that order.

        Equal input gives the same object. A `session_id` brings its caller's profile, or perhaps a canary.
        """
        unless_chosen = self.assigned_profile(session_id) if session_id else None
        if unless_chosen:
            overrides = {**(overrides or {}), "profile": None}
        elif session_id:
            unless_chosen = _canary_of(session_id, self._shares)
        return self._resolve(session, dumps(overrides) if overrides else b"{}", unless_chosen)

    def assigned_profile(self, session_id: str) -> str | None:
        """Return the profile that `gateway.profiles` gives the session's caller. It wins over the session's choice."""
        return self.service.gateway.profiles.get(caller_of(session_id) or "")

    def unknown_choices(self, chosen: Mapping[str, Any]) -> dict[str, str]:
        """Return a session's `profile` and `pipeline`, where this configuration lacks them and no lock voids them."""
        return {
            setting: name
            for setting in ("profile", "pipeline")
            if isinstance(name := chosen.get(setting), str)
            and name not in self._choices(setting)
            and setting not in self.service.locked
        }

    def require_choice(self, setting: str, name: Any) -> None:
        """Raises `ConfigError` unless there is a `profile` or `pipeline` of this name."""
        if name not in (known := self._choices(setting)):
            raise ConfigError(f"{setting}: no such {setting}{did_you_mean(str(name), known)}")

    def check_change(
        self, field: str, change: Mapping[str, Any], old_profile: Any, new_profile: Any, session_id: str
    ) -> None:
        """Refuse a turn's `settings` or `overrides` if they reach for what the operator or either profile holds."""
        if assigned := self.assigned_profile(session_id):
            old_profile = new_profile = assigned
        stays = str(old_profile or self._defaults.get("profile")) == str(new_profile or self._defaults.get("profile"))
        locked = {*self.service.locked, *self._locked_by(old_profile), *self._locked_by(new_profile)}
        if new_profile is None and (canary := _canary_of(session_id, self._shares)):
            locked.update(self._locked_by(canary))
        # A profile that locks `profile` can be entered, and not left.
        if stays or "profile" not in (*self.service.locked, *self._locked_by(old_profile)):
            locked.discard("profile")
        problems = []
        for name in change:
            if name.partition(".")[0] in OPERATOR_ONLY:
                problems.append(f"{field}.{name[:100]}: only the operator may set this")
            elif name not in _SETTINGS:
                problems.append(f"{field}.{name[:100]}: unknown setting{did_you_mean(name, _SETTINGS)}")
            elif name in locked:
                problems.append(f"{field}.{name}: locked by the configuration")
            if len(problems) == 3:
                break
        if problems:
            raise ConfigError(*problems)

    def _resolve(self, session: bytes, overrides: bytes, unless_chosen: str | None) -> SessionConfig:
        key = (session, overrides, unless_chosen)
        return self._resolved.get(key) or self._resolved.setdefault(key, self._merge(*key))

    def _merge(self, session: bytes, overrides: bytes, unless_chosen: str | None) -> SessionConfig:
        chosen = {name: value for name, value in (loads(session) | loads(overrides)).items() if value is not None}
        if "profile" in self.service.locked:
            chosen.pop("profile", None)
        name = chosen.get("profile", unless_chosen or self._defaults.get("profile"))
        if name is not None:
            self.require_choice("profile", name)
        profile = self._profile(name)
        # What a session stored before a lock came into force gives way to it.
        locked = {*self.service.locked, *profile.locked} - {"profile"}
        allowed = {key: value for key, value in chosen.items() if key not in locked}
        merged = self._defaults | profile.settings | allowed | {"profile": name}
        if "system_prompt" in locked and merged.get("system_prompt"):
            merged["enforce_system_prompt"] = True
        if "models" in self._defaults and "models" in profile.settings:
            merged["models"] = self._defaults["models"] | profile.settings["models"]
        settings = read_only(SessionConfig.parse(merged))
        self.require_choice("pipeline", settings.pipeline)
        return settings

    def _choices(self, setting: str) -> tuple[str, ...]:
        return (*self.service.profiles,) if setting == "profile" else (*BUILT_IN_PIPELINES, *self.service.pipelines)

    def _locked_by(self, profile: Any) -> tuple[str, ...]:
        return self._profile(str(profile or self._defaults.get("profile"))).locked

    def _profile(self, name: str | None) -> Profile:
        return self.service.profiles.get(name or "", _NO_PROFILE)

    def _problems(self) -> list[str]:
        shared = _problems_in(self._defaults)
        problems = list(shared)
        if (total := sum(self._shares.values())) > 1 + 1e-9:  # A sum of floats is not exact.
            problems.append(f"profiles: their shares add up to {total:g}, which is more than 1")
        for name in (None, *self.service.profiles):
            place = f"profiles.{name}." if name else ""
            for setting in self._profile(name).locked if name else self.service.locked:
                if setting not in _SETTINGS:
                    problems.append(f"{place}locked: unknown setting {setting}{did_you_mean(setting, _SETTINGS)}")
            own = _problems_in(self._profile(name).settings)
            if not own and not shared:
                try:
                    self._resolve(b"{}", b"{}", name)
                except ConfigError as error:
                    own = list(error.problems)
            problems += [place + problem for problem in own]
        for caller, name in self.service.gateway.profiles.items():
            if name not in self.service.profiles:
                hint = did_you_mean(name, self.service.profiles)
                problems.append(f"gateway.profiles.{caller}: no such profile{hint}")
            elif self._profile(name).share or name == self._defaults.get("profile"):
                problems.append(f"gateway.profiles.{caller}: others get {name} too, as the default or as a canary")
        return problems


def _canary_of(session_id: str, shares: Mapping[str, float]) -> str | None:
    """Choose by the id alone, so that every worker and every replay agrees.

    A session is a point between 0 and 1, and each canary covers the stretch around an anchor of its own. Anchors do not
    depend on shares, so a stretch grows without moving the others. Where two would overlap, the smaller is cut out of
    the line first, and the larger continues beyond it. No rule avoids every such move: it would have to give each of
    three canaries a half that overlaps neither of the others'.
    """
    if not shares:
        return None
    point = int.from_bytes(hashlib.sha256(f"{min(shares)}\0{session_id}".encode()).digest()[:8]) / 2**64
    anchors, length = {name: _anchor(index) for index, name in enumerate(shares)}, 1.0
    for name, share in sorted(shares.items(), key=lambda item: item[1]):
        length -= share
        start = max(min(anchors[name] - share / 2, length), 0)
        if start <= point < start + share:
            return name
        point = _after_cut(point, start, share)
        anchors = {other: _after_cut(anchor, start, share) for other, anchor in anchors.items()}
    return None


def _anchor(index: int) -> float:
    """The anchors are the two ends of the line, and then 1/2, 1/4, 3/4, 1/8 and so on."""
    return index if index < 2 else (2 * index - 1) / (1 << (index - 1).bit_length()) - 1


def _after_cut(position: float, start: float, width: float) -> float:
    return position if position < start else max(start, position - width)


def _split(table: Mapping[str, Any], reserved: Container[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    settings = {name: value for name, value in table.items() if name not in reserved}
    return settings, {name: value for name, value in table.items() if name in reserved}


def _sound_sections(operator: dict[str, Any]) -> tuple[ServiceConfig, list[str]]:
    """Faulty sections are left out, so that the others can still be checked."""
    try:
        return ServiceConfig.model_validate(operator), []
    except ValidationError as error:
        faulty = {detail["loc"][0] for detail in error.errors() if detail["loc"]} or set(operator)
        sound = {name: section for name, section in operator.items() if name not in faulty}
        return _sound_sections(sound)[0], describe(error, ServiceConfig)


def _gather_settings(profile: Any) -> Any:
    if not isinstance(profile, dict):
        return profile
    settings, rest = _split(profile, Profile.model_fields.keys() - {"settings"})
    return {"settings": settings, **rest}


def _problems_in(settings: Mapping[str, Any]) -> list[str]:
    unknown, known = _split(settings, _SETTINGS)
    names = (*_SETTINGS, *ServiceConfig.model_fields)
    problems = [f"{name}: unknown setting{did_you_mean(name, names)}" for name in unknown]
    try:
        SessionConfig.parse(known)
        checked_dumps(known)
    except ConfigError as error:
        problems += error.problems
    except JsonError as error:
        problems.append(f"a setting cannot be written as JSON: {error}")
    return problems
