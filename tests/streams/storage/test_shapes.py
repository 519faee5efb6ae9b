from typing import NamedTuple

import pytest

from ctxstream.streams.storage.shapes import Array, Changes, Each, Key, Object


class Pot(NamedTuple):
    height: int
    clay: str = "stoneware"
    glaze: str | None = None
    price: int = 0


class Shelf(NamedTuple):
    pots: tuple[Pot, ...]


KEYS = (Key("height"), Key("clay"), Key("glaze", since=2), Key("price", since=2))


def written(shape, value):
    formats = set()
    stored = shape.write(value, formats)
    assert shape.read(stored) == value
    return stored, max(formats, default=1)


def test_a_later_key_is_written_and_raises_the_format_only_when_it_is_set():
    array, named = Array(Pot, *KEYS), Object(Pot, *KEYS)
    assert written(array, Pot(9)) == ([9, "stoneware"], 1)
    assert written(array, Pot(9, glaze="ash")) == ([9, "stoneware", "ash"], 2)
    assert written(array, Pot(9, price=4)) == ([9, "stoneware", None, 4], 2)
    assert written(named, Pot(9)) == ({"height": 9, "clay": "stoneware"}, 1)
    assert written(named, Pot(9, price=4)) == ({"height": 9, "clay": "stoneware", "price": 4}, 2)


def test_a_later_key_deep_inside_raises_the_format():
    shelf = Object(Shelf, Key("pots", Each(Array(Pot, *KEYS))))
    assert written(shelf, Shelf((Pot(9), Pot(8, glaze="ash"))))[1] == 2


def test_a_change_back_to_the_default_is_written():
    assert written(Changes(Pot, *KEYS), {"glaze": None}) == ({"glaze": None}, 2)


def test_fields_can_be_renamed_and_reordered_without_changing_what_is_stored():
    keys = (Key("body", attribute="clay"), Key("size", attribute="height"), *KEYS[2:])
    assert written(Array(Pot, *keys), Pot(9)) == (["stoneware", 9], 1)
    assert written(Object(Pot, *keys), Pot(9)) == ({"body": "stoneware", "size": 9}, 1)


def test_a_field_without_a_key_is_refused_at_once():
    with pytest.raises(TypeError, match="Pot and its stored keys differ in price"):
        Array(Pot, *KEYS[:3])
