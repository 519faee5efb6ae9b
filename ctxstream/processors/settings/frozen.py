"""Read-only dicts and lists, for settings that sessions share. A copy of one is an ordinary dict or list."""

from typing import Any, NoReturn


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


def frozen(value: Any) -> Any:
    """An equal value whose dicts and lists, at any depth, are read-only. Objects of other classes stay as they are."""
    if type(value) is dict:
        return _FrozenDict({key: frozen(item) for key, item in value.items()})
    if type(value) is list:
        return _FrozenList(map(frozen, value))
    return tuple(map(frozen, value)) if type(value) is tuple else value
