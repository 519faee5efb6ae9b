"""Expand `{{variables}}`, and wrap what the user wrote in the operator's template.

Time and chance are fixed by the message, so an old message never changes.
"""

import random
import re
import string
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, Origin
from ctxstream.processors.messages.parts import text_part
from ctxstream.processors.plugin.base import MessageTransform
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.settings.session import SessionConfig

PLACEHOLDER = re.compile(r"(?<!\{)\{\{([^{}\n]{0,200}+)\}\}")
CHANGES_EVERY_TURN = ("time", "datetime", "minute", "second", "iso", "timestamp")

_SLOT = re.compile(r"\{\{\s*+text\s*+\}\}")
_LONGEST_RESULT = 2**25
_MOST_GROWTH = 2**22  # Values may name each other, which would otherwise let a few bytes become gigabytes.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_DATE_FORMATS = {
    "en": "{0.month}/{0.day}/{0.year}",
    "en-us": "{0.month}/{0.day}/{0.year}",
    **dict.fromkeys(("en-gb", "en-au", "en-in", "en-ie", "fr", "es", "pt", "it"), "{0:%d/%m/%Y}"),
    **dict.fromkeys(("de", "ru", "pl", "tr"), "{0:%d.%m.%Y}"),
    **dict.fromkeys(("zh", "zh-cn", "zh-tw", "ja"), "{0.year}/{0.month}/{0.day}"),
}


def _date(moment: datetime, locale: str) -> str:
    language = locale.partition("-")[0]
    return (_DATE_FORMATS.get(locale) or _DATE_FORMATS.get(language) or "{0:%Y-%m-%d}").format(moment)


def _time(moment: datetime, locale: str) -> str:
    if locale not in ("en", "en-us"):
        return f"{moment:%H:%M:%S}"
    return f"{(moment.hour - 1) % 12 + 1}:{moment:%M:%S} {'AM' if moment.hour < 12 else 'PM'}"


_CLOCK: dict[str, Callable[[datetime, str], str]] = {
    "date": _date,
    "time": _time,
    "datetime": lambda moment, locale: f"{_date(moment, locale)}, {_time(moment, locale)}",
    "year": lambda moment, _: str(moment.year),
    "month": lambda moment, _: f"{moment:%m}",
    "day": lambda moment, _: f"{moment:%d}",
    "hour": lambda moment, _: f"{moment:%H}",
    "minute": lambda moment, _: f"{moment:%M}",
    "second": lambda moment, _: f"{moment:%S}",
    "weekday": lambda moment, _: _WEEKDAYS[moment.weekday()],
    "iso": lambda moment, _: moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
    "timestamp": lambda moment, _: str((moment - _EPOCH) // timedelta(milliseconds=1)),
}
_CHANCE: dict[str, Callable[[random.Random], object]] = {
    "random": lambda chance: chance.randint(1, 1_000_000),
    "random_int": lambda chance: chance.randint(1, 100),
    "random_digit": lambda chance: chance.randint(0, 9),
    "random_float": lambda chance: f"{chance.uniform(0, 100):.2f}",
    "random_bool": lambda chance: chance.choice(("true", "false")),
    "random_hex": lambda chance: f"{chance.getrandbits(24):06x}",
    "random_string": lambda chance: "".join(chance.choices(string.digits + string.ascii_lowercase, k=13)),
    "uuid": lambda chance: uuid.UUID(int=chance.getrandbits(128), version=4),
    "uuid_short": lambda chance: f"{chance.getrandbits(32):08x}",
}
_EMPTY_UNLESS_GIVEN = ("username", "nickname", "email", "language", "platform", "user_agent")


class PlaceholderVariablesProcessor(MessageTransform):
    """Expands the system prompt. With `in_chat`, user and assistant messages too. Never what a tool returned."""

    ignored_kinds: tuple[str, ...] = ("user", "assistant", "tool")

    def __init__(self, in_chat: bool = False) -> None:
        self.ignored_kinds = () if in_chat else self.ignored_kinds
        self._kinds = ("head", *SYSTEM_ROLES, "user", "assistant") if in_chat else ("head",)

    def applies(self, settings: SessionConfig) -> bool:
        return settings.variable_depth > 0

    def transform_message(self, message: Message, scope: Scope) -> Message:
        if message.origin.kind not in self._kinds:
            return message
        expanded = message.map_text(lambda text: _expand(text, message.origin, scope))
        scope.count("expanded", expanded is not message)
        return expanded


def _expand(text: str, origin: Origin, scope: Scope) -> str:
    """Replace known placeholders, `variable_depth` times over. Unknown ones stay as written."""
    room = _MOST_GROWTH

    def substitute(placeholder: re.Match[str]) -> str:
        nonlocal room
        value = _value(placeholder[1].strip(), origin, scope)
        room -= len(value or "")
        if room < 0:
            raise ValueError(f"variables expand to more than {_MOST_GROWTH} characters")
        return placeholder[0] if value is None else value

    for _ in range(scope.settings.variable_depth):
        if "{{" not in text:
            break
        text = PLACEHOLDER.sub(substitute, text)
    return text


def _value(name: str, origin: Origin, scope: Scope) -> str | None:
    settings = scope.settings
    if name in settings.variables:
        given = settings.variables[name]
        return str(given).lower() if isinstance(given, bool) else str(given)
    if name in _CLOCK and origin.at is not None:
        moment = (_EPOCH + timedelta(milliseconds=origin.at)).astimezone(ZoneInfo(settings.timezone))
        return _CLOCK[name](moment, settings.locale.lower().replace("_", "-"))
    if name in _CHANCE:
        return str(_CHANCE[name](random.Random(f"{scope.session_id}\0{origin.id}\0{name}")))
    if name in ("timezone", "locale"):
        return str(getattr(settings, name))
    return "" if name in _EMPTY_UNLESS_GIVEN else None


class InputTemplateProcessor(MessageTransform):
    """Puts each user message into the `{{text}}` slots of `input_template`, or after it if it has none."""

    runs_before = (PlaceholderVariablesProcessor,)

    def __init__(self, expand_variables: bool = True) -> None:
        """Variables are expanded before the user's text goes in, so that text stays as it was typed."""
        self.expand_variables = expand_variables

    def applies(self, settings: SessionConfig) -> bool:
        return bool(settings.input_template)

    def transform_message(self, message: Message, scope: Scope) -> Message:
        if message.origin.kind != "user":
            return message
        around = _SLOT.split(scope.settings.input_template or "")
        if self.expand_variables:
            around = [_expand(stretch, message.origin, scope) for stretch in around]
        if len(around) == 1:
            around = [around[0] + "\n\n", ""]
        if len(around) * len(message.text) > _LONGEST_RESULT:
            raise ValueError(f"input_template repeats the text to more than {_LONGEST_RESULT} characters")
        scope.count("wrapped")
        text = message.text.join(around)
        if not isinstance(message.content, list):
            return message.replace(content=text)
        return message.replace(content=[text_part(text), *(part for part in message.content if part["type"] != "text")])
