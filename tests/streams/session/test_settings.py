import json
import re

import pytest

from ctxstream.processors import MessageTransform
from ctxstream.processors.testing import user
from ctxstream.streams.config import Configuration
from tests.support.histories import chat
from tests.support.sessions import Driver, texts

SECRET = "password=hunter22 of patient 4711"
PATIENTS = {"redact_patterns": [r"patient \d+"]}


class Masker(MessageTransform):
    redacts = True

    def transform_message(self, message, scope):
        return message.replace(content="masked")


class Names(MessageTransform):
    redacts = True

    def transform_message(self, message, scope):
        return message.map_text(lambda text: text.replace("Quartermaine", "[name]"))


def pipeline(*processors, name="mine"):
    return {"pipelines": {name: {"processors": list(processors)}}}


def profile(**settings):
    return {"profiles": {"mine": settings}}


def after_removal(before, after, as_released=False):
    """A session that chose `mine` under the configuration `before`, loaded from its rows under `after`."""
    driver = Driver(**before, window={"max_messages": 8})
    driver.send(settings={"profile" if "profiles" in before else "pipeline": "mine"})
    driver.play([*chat(8), user(SECRET)])
    if as_released:
        rows = {offset: json.loads(row) for offset, row in driver.rows.items()}
        assert sum(row.pop("masks", None) is not None for row in rows.values())
        driver.rows = {offset: json.dumps(row).encode() for offset, row in rows.items()}
    driver.config = Configuration(after)
    driver.restart()
    return driver


def test_a_session_falls_back_while_its_profile_is_away_and_returns_to_it():
    with_it = profile(model="special") | {"model": "usual"}
    driver = after_removal(with_it, {"model": "usual"})

    replies = [driver.send(user("Hello"), **turn) for turn in ({}, {"settings": {"profile": "mine", "max_turns": 9}})]
    replies.append(driver.send(user("Hello"), overrides={"max_turns": 1}))

    assert [(reply.profile, reply.request["model"]) for reply in replies] == [(None, "usual")] * 3
    assert driver.outputs.removed == {"profile": "mine"}
    driver.config = Configuration(with_it)
    assert driver.send(user("Hello")).request["model"] == "special"


def test_a_removed_pipeline_gives_way_to_the_profiles():
    profiles = {"profile": "usual", "profiles": {"usual": {"pipeline": "lobechat"}}}
    driver = Driver(**pipeline("default"), **profiles)
    driver.send(settings={"pipeline": "mine"})
    driver.config = Configuration(profiles)
    assert driver.send(user("Hello")).status == "ok" and driver.outputs.variant == ("usual", "lobechat")


@pytest.mark.parametrize("field", ["settings", "overrides"])
@pytest.mark.parametrize("setting", ["profile", "pipeline"])
def test_a_name_that_a_turn_newly_chooses_must_exist(field, setting):
    driver = after_removal(profile(), {})
    assert f"no such {setting}" in driver.send(user("Hello"), **{field: {setting: "other"}}).error.message


@pytest.mark.parametrize("as_released", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (profile(redact=True), {}),
        (profile(redact=True), PATIENTS),
        (profile(redact=True, **PATIENTS), {"redact": True}),
        (profile(**PATIENTS), {"redact_patterns": ["other"]}),
    ],
)
def test_no_request_is_built_with_weaker_redaction(before, after, as_released):
    driver = after_removal(before, after, as_released)

    for turn in ({"message": user("Hello")}, {"emit": True}, {"op": "replace", "messages": [user(SECRET)]}):
        refused = driver.send(**turn)
        assert (refused.error.code, refused.error.applied) == ("invalid_turn", False)
        assert "mine was removed" in refused.error.message and driver.outputs.dead_letter
        driver.restart()

    assert driver.send(op="read").history.state == "active"
    assert driver.send(op="forget").status == "stored" and driver.send(user("Hello")).status == "ok"


def test_a_plugin_that_redacts_is_not_left_behind():
    masking = ("default", f"{__name__}:Masker")
    assert "would redact less" in after_removal(pipeline(*masking), {"redact": True}).send(user("Hi")).error.message
    assert texts(after_removal(pipeline(*masking), pipeline(*masking, name="default")).send(user("Hi")))[-1] == "masked"


@pytest.mark.parametrize(
    ("before", "after", "as_released"),
    [
        (profile(redact=True, max_turns=3), {"redact": True, **PATIENTS}, False),
        (profile(model="special") | {"redact": True}, {"redact": True}, True),
        (profile(model="special"), {"redact": True}, True),
        (pipeline("default") | {"redact": True, "max_turns": 3}, {"redact": True}, True),
    ],
)
def test_a_default_that_redacts_as_much_is_good_enough(before, after, as_released):
    request = str(texts(after_removal(before, after, as_released).send(user("Hello"))))
    assert "password" in request and "hunter22" not in request


def test_the_backend_may_choose_another_profile_only_if_it_masks_as_much():
    driver = after_removal(profile(redact=True), {"profiles": {"other": {"redact": True}}})
    assert "not weaken" in driver.send(user("Hello"), settings={"profile": None}).error.message
    assert "hunter22" not in str(texts(driver.send(user("Hello"), settings={"profile": "other"})))


MASKED = {"redact": True, "pipeline": "mine", **PATIENTS, **pipeline("default", f"{__name__}:Names")}
LAX = {"profiles": {"plain": {"redact": False}, "bare": {"pipeline": "default"}, "open": {"redact_patterns": []}}}
CHANGES = [{"redact": False}, {"redact": None}, {"pipeline": "default"}, {"pipeline": "lobechat"}, {"pipeline": None}]
CHANGES += [{"profile": name} for name in (*LAX["profiles"], None)] + [{"texts": {"redacted": ""}}]


@pytest.mark.parametrize("field", ["settings", "overrides"])
@pytest.mark.parametrize("change", CHANGES, ids=str)
@pytest.mark.parametrize("chosen_by", ["operator", "profile", "session"])
def test_no_turn_weakens_masking(chosen_by, change, field):
    own = {"redact": True, "pipeline": "mine"}
    config, settings = {
        "operator": (MASKED | LAX, {}),
        "profile": (
            {"pipelines": MASKED["pipelines"], "profiles": LAX["profiles"] | {"strict": own | PATIENTS}},
            {"profile": "strict"},
        ),
        "session": ({"pipelines": MASKED["pipelines"], **PATIENTS, **LAX}, own),
    }[chosen_by]
    driver = Driver(**config)
    assert driver.send(user(f"{SECRET} Quartermaine"), settings=settings).status == "ok"

    changed, following = driver.send(user("Go on."), **{field: change}), driver.send(user("And?"))

    assert changed.status == "ok" or "not weaken" in changed.error.message
    assert "password" in str(following.request)
    assert not re.search("hunter22|4711|Quartermaine", f"{changed.request} {following.request}")


@pytest.mark.parametrize("field", ["settings", "overrides"])
def test_a_turn_may_tighten_masking(field):
    driver = Driver(pipelines=MASKED["pipelines"])
    reply = driver.send(user(f"{SECRET} Quartermaine"), **{field: {"redact": True, "pipeline": "mine"}})
    assert texts(reply) == ["password=[redacted] of patient 4711 [name]"]


def test_what_a_session_chose_earlier_gives_way_to_the_operators_new_masking():
    driver = Driver()
    driver.send(user(f"{SECRET} Quartermaine"), settings={"redact": False, "pipeline": "lobechat"})
    driver.config = Configuration(MASKED)
    assert texts(driver.send(user("Go on.")))[0] == "password=[redacted] of [redacted] [name]"
