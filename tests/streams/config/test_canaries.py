import hashlib
from collections import Counter

import pytest

from ctxstream.processors import ConfigError
from ctxstream.processors.testing import user
from ctxstream.streams.config import Configuration
from tests.support.sessions import Driver

SESSIONS = [f"chat-{number}" for number in range(4000)]


def profiles_of(**shares):
    config = Configuration({"profiles": {name: {"share": share} for name, share in shares.items()}})
    held = config.profiles()  # As sessions would, or each lookup validates the settings again.
    found = {session: config.settings(session_id=session).profile for session in SESSIONS}
    assert set(found.values()) <= held.keys()
    return found


@pytest.mark.parametrize("shares", [{"a": 0.05}, {"a": 0.5, "b": 0.3}, {"a": 0.1, "b": 0.2, "c": 0.7}, {"a": 1}])
def test_each_canary_gets_its_share(shares):
    counts = Counter(profiles_of(**shares).values())
    for name, share in (shares | {None: round(1 - sum(shares.values()), 6)}).items():
        assert abs(counts[name] - share * len(SESSIONS)) <= 4 * (len(SESSIONS) * share * (1 - share)) ** 0.5


@pytest.mark.parametrize(
    ("shares", "raised"),
    [
        ({"b": 0.1, "a": 0.1}, {"a": 0.9}),
        ({"b": 0.1, "a": 0.6}, {"b": 0.4}),
        ({"b": 0.3, "a": 0}, {"a": 0.5}),
        ({"a": 0.3}, {"b": 0.5}),
        ({"a": 0.1, "b": 0.1}, {"c": 0.2}),
        *(({"a": 0.1, "b": 0.1, "c": 0.1}, {name: 0.8}) for name in "abc"),
        ({"a": 0.2, "b": 0.2, "c": 0.05}, {"c": 0.15}),
        *((dict.fromkeys("abc", 1 / 3) | {name: 0.01}, {name: 1 / 3}) for name in "abc"),
    ],
)
def test_raising_a_share_takes_sessions_only_from_the_default(shares, raised):
    before, after = profiles_of(**shares), profiles_of(**shares | raised)
    assert {(before[one], after[one]) for one in SESSIONS if before[one] != after[one]} == {(None, *raised)}


def test_a_lone_canary_has_the_sessions_that_the_last_release_gave_it():
    drawn = {one for one in SESSIONS if hashlib.sha256(f"next\0{one}".encode()).digest()[0] < 64}
    assert {one for one, profile in profiles_of(next=0.25).items() if profile} == drawn


def test_a_canary_takes_a_session_under_way_until_it_chooses_or_the_share_is_withdrawn():
    def config(share):
        canary = {"model": "new", "share": share, "locked": ["model", "profile"]}
        return Configuration({"profile": "usual", "profiles": {"usual": {"model": "old"}, "next": canary}})

    def answer(share, **turn):
        driver.config = config(share)
        reply = driver.send(user("Hello"), **turn)
        return reply.error.message if reply.error else (reply.profile, reply.request["model"])

    driver = Driver()
    assert [answer(0), answer(1), answer(0)] == [("usual", "old"), ("next", "new"), ("usual", "old")]
    assert answer(1, overrides={"max_turns": 1}) == ("next", "new")
    assert answer(1, settings={"model": "mine"}) == "settings.model: locked by the configuration"
    assert answer(1, settings={"profile": "usual", "model": "mine"}) == ("usual", "mine")
    assert config(0).digest != config(0.5).digest


def test_a_canary_is_served_and_checked_where_turns_may_not_choose_a_profile():
    assert Driver(locked=["profile"], profiles={"next": {"share": 1}}).send(user("Hello")).profile == "next"
    with pytest.raises(ConfigError, match=r"profiles\.next\.pipeline: no such pipeline"):
        Configuration({"locked": ["profile"], "profiles": {"next": {"share": 1, "pipeline": "absent"}}})


@pytest.mark.parametrize(
    ("shares", "problem"),
    [((5,), "profiles.0.share"), ((-0.1,), "share"), (("5%",), "share"), ((True,), "share"), ((0.6, 0.6), "up to 1.2")],
)
def test_impossible_shares_are_refused(shares, problem):
    with pytest.raises(ConfigError, match=problem):
        Configuration({"profiles": {str(number): {"share": share} for number, share in enumerate(shares)}})
