"""Read-only dicts and lists, for settings that sessions share. A copy of one is an ordinary dict or list."""

from typing import Any, NoReturn

from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.validation import StrictModel


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError("settings are read-only: change a copy")


class _FrozenDict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def read_only(settings: SessionConfig) -> SessionConfig:
    """Equal settings that no plugin can change, at any depth. The caller's own stay as they are."""
    return settings if isinstance(settings.request_params, _FrozenDict) else _frozen(settings)


def _frozen(value: Any) -> Any:
    if type(value) is dict:
        return _FrozenDict({key: _frozen(item) for key, item in value.items()})
    if type(value) is list:
        return _FrozenList(map(_frozen, value))
    if isinstance(value, StrictModel):
        value = value.model_copy()
        vars(value).update(_frozen(vars(value)))
    return tuple(map(_frozen, value)) if type(value) is tuple else value
