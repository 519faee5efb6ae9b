"""All the values here are made up, or are the examples that issuers publish."""

import json

import pytest

from ctxstream.cli import main
from ctxstream.processors import ConfigError, default_engine
from ctxstream.processors.testing import assistant, call, result, user
from ctxstream.streams.records.events import ExpireEvent
from tests.support.sessions import Driver, texts

ALL = {"redact_personal": ["email", "phone", "card", "iban", "ssn"]}
SPELLINGS = [
    ("email", ["ada.l@example.com", "Ada.L@Example.COM", "ada.l%40example.com"]),
    ("email", ["o'neil+shop@mail.example.co.uk"]),
    ("email", ["jürgen_9@bücher.example"]),
    ("email", ["иван@пример.рф"]),
    ("phone", ["+1 415 555 0132", "(415) 555-0132", "415-555-0132", "415.555.0132", "1-415-555-0132", "+14155550132"]),
    ("phone", ["555-123-4567", "(555) 123-4567", "+1 (555) 123-4567"]),
    ("phone", ["+44 20 7946 0958", "020 7946 0958", "+44 (0)20 7946 0958", "0044 20 7946 0958", "(020) 7946 0958"]),
    ("phone", ["+44 7400 123456", "07400 123456"]),
    ("phone", ["+33 1 99 00 12 34", "01 99 00 12 34", "01.99.00.12.34"]),
    ("phone", ["+33 6 12 34 56 78", "06 12 34 56 78"]),
    ("phone", ["+49 30 23125123", "030 23125123", "030/23125123", "+49 (0) 30 / 231 251 23"]),
    ("phone", ["+81 90-1234-5678", "090-1234-5678", "０９０－１２３４－５６７８"]),
    ("phone", ["+86 131 2345 6789", "131 2345 6789", "131-2345-6789"]),
    ("phone", ["+91 81234 56789", "81234 56789", "081234 56789"]),
    ("phone", ["+55 11 96123-4567", "(11) 96123-4567"]),
    ("phone", ["+61 491 570 156", "0491 570 156"]),
    ("phone", ["+34 612 34 56 78", "612 34 56 78"]),
    ("phone", ["+7 912 345-67-89", "8 (912) 345-67-89"]),
    ("card", ["4111111111111111", "4111 1111 1111 1111", "4111-1111-1111-1111", "4111\u00a01111\u00a01111\u00a01111"]),
    ("card", ["378282246310005", "3782 822463 10005"]),
    ("card", ["2223 0031 2200 3222"]),
    ("card", ["3566 0020 2036 0505"]),
    ("card", ["6200 0000 0000 0005"]),
    ("iban", ["DE89370400440532013000", "DE89 3704 0044 0532 0130 00", "de89 3704 0044 0532 0130 00"]),
    ("iban", ["GB82WEST12345698765432", "GB82 WEST 1234 5698 7654 32", "GB82-WEST-1234-5698-7654-32"]),
    ("iban", ["FR14 2004 1010 0505 0001 3M02 606"]),
    ("iban", ["BE68 5390 0754 7034"]),
    ("iban", ["NO93 8601 1117 947"]),
    ("ssn", ["123-45-6789", "123 45 6789"]),
    ("ssn", ["130-692-544"]),
    ("ssn", ["2 95 10 99 126 111 93"]),
    ("ssn", ["756.9217.0769.85"]),
]


def masked(text, **settings):
    return default_engine().process([user(text)], ALL | settings).messages[0]["content"]


@pytest.mark.parametrize(("kind", "spellings"), SPELLINGS, ids=[one[1][0] for one in SPELLINGS])
@pytest.mark.parametrize("around", ["Use {} for it", "It is {}.", "a,{},7", "'{}'", "请用{}谢谢", r"one\n{}\n", "({})"])
def test_a_value_gets_one_placeholder_however_it_is_written(kind, spellings, around):
    said = "\n".join(map(around.format, spellings))
    assert masked(said).split("\n") == [around.format(f"[{kind} 1]")] * len(spellings)


def test_no_two_values_share_a_placeholder():
    values = [spellings[0] for _, spellings in SPELLINGS] + ["+1 207 946 0958"]
    assert len(set(masked("\n".join(values)).split("\n"))) == len(values)


def test_a_placeholder_does_not_depend_on_its_value():
    assert {masked(f"+1 415 555 01{ending}") for ending in range(10, 30)} == {"[phone 1]"}


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("4111 1111 1111 1111 12/29 123", "[card 1] 12/29 123"),
        ("4111111111111111 5555555555554444", "[card 1] [card 2]"),
        ("415-555-0132 415-555-0133", "[phone 1] [phone 2]"),
        ("020 7946 0958 020 7946 0959", "[phone 1] [phone 2]"),
        ("Room 12 415-555-0132 x7", "Room 12 [phone 1] x7"),
        ("Phone: 4155550132, or (415) 555-0132", "Phone: [phone 1], or [phone 1]"),
        ("电话13812345678或+86 138 1234 5678", "电话[phone 1]或[phone 1]"),
        ("Tel. 555-0132", "Tel. [phone 1]"),
        ("SSN 123456789 is 123-45-6789", "SSN [ssn 1] is [ssn 1]"),
        ("<mailto:ada@example.com?subject=x> _ada@example.com_", "<mailto:[email 1]?subject=x> _[email 1]_"),
        ('{"phone":4155550132,"order":4155550132}', '{"phone":"[phone 1]","order":4155550132}'),
    ],
)
def test_neighbours_and_labels(said, shown):
    assert masked(said) == shown


@pytest.mark.parametrize(
    "text",
    [
        "order 4111111111111112, 1234567812345670, 4155550132 or 112-4455667-1234567",
        "DE89 3704 0044 0532 0130 01, 000-12-3456 and Boston, MA 02110-1301",
        "at 2026-03-01 09:30:15, 01.03.2026 09:30, 03/01/2026 or 1772357415000",
        "192.168.100.200 v10.15.7 0.4111111111111111 +49.1234567 1 234 567 890",
        "123e4567-e89b-12d3-a456-426614174000 00000000-0000-0000-0000-000000000000",
        "git@example.com:a/b.git react@18.2.0 logo@2x.png\n+@pytest.mark.slow",
        "10 20 30 40 50 60 and 00 00 00 01 00 00 00 02",
    ],
)
def test_what_only_looks_personal_stays(text):
    assert masked(text) == text


def test_only_the_listed_kinds_are_masked_and_an_unknown_one_is_refused():
    assert masked("ada@example.com 415-555-0132", redact_personal=["phone"]) == "ada@example.com [phone 1]"
    with pytest.raises(ConfigError, match="redact_personal"):
        masked("Hello", redact_personal=["name"])


def test_the_locale_says_which_country_a_national_number_is_from():
    assert masked("0612 345 678 is +31 6 12345678", locale="nl-NL") == "[phone 1] is [phone 1]"
    assert masked("0612 345 678 is +33 6 12 34 56 78", locale="fr-FR") == "[phone 1] is [phone 1]"


def test_tools_calls_and_results_share_the_numbers():
    tools = [{"name": "mail", "description": "Copies desk@example.com.", "input_schema": {"type": "object"}}]
    chat = [user("ada@example.com"), assistant(None, call("c", "mail", to="ada@example.com"))]
    built = default_engine().process([*chat, result("c", "desk@example.com")], ALL | {"tools": tools})
    question, asked, answer = built.messages
    assert (question["content"], answer["content"]) == ("[email 2]", "[email 1]")
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"]) == {"to": "[email 2]"}
    assert "Copies [email 1]." in str(built.request["tools"])


def test_values_beyond_the_table_are_masked_without_a_number(monkeypatch):
    monkeypatch.setattr("ctxstream.processors.plugin.context._MOST_NUMBERED", 1)
    assert masked("a@example.com b@example.com a@example.com") == "[email 1] [email] [email 1]"


@pytest.mark.parametrize("restarts", [False, True])
def test_numbers_outlast_a_restart_a_trim_and_a_delete(restarts):
    driver = Driver(window={"max_messages": 6}, **ALL)
    for number in range(1, 13):
        assert texts(driver.send(user(f"p{number}@example.com"), id=f"q{number}"))[-1].endswith(f"[email {number}]")
        driver.send(assistant("Noted."))
        if restarts:
            driver.restart()
    driver.send(op="delete", message_id="q12")
    assert "p2@" not in driver.stored_text()
    reply = driver.send(user("new@example.com p2@example.com p12@example.com"))
    assert texts(reply)[-1].endswith("[email 13] [email 2] [email 12]")


def test_a_worker_that_restarts_gives_the_replies_of_one_that_does_not():
    def replies(restarts):
        driver = Driver(**ALL)
        for turn in [
            {"message": user("a@example.com")},
            {"op": "sync", "dry_run": True, "messages": [user("a@example.com"), user("b@example.com")]},
            {"message": user("c@example.com"), "knowledge": [{"text": "d@example.com"}]},
            {"message": user("e@example.com"), "overrides": {"max_context_tokens": 5000}},
            {"op": "replace", "messages": [user("b@example.com e@example.com a@example.com")]},
        ]:
            yield texts(driver.send(**turn))
            if restarts:
                driver.restart()

    assert list(replies(True)) == list(replies(False))
    assert list(replies(False))[-1] == ["[email 5] [email 4] [email 1]"]


def test_a_turn_may_add_a_kind_and_can_take_none_away_even_after_expiry():
    driver, said = Driver(redact_personal=["email"]), user("ada@example.com 415-555-0132")
    assert texts(driver.send(said, settings={"redact_personal": ["phone"]})) == ["[email 1] [phone 2]"]
    for weaker in ({"settings": {"redact_personal": None}}, {"overrides": {"redact_personal": ["phone"]}}):
        assert "redact_personal" in driver.send(said, **weaker).error.message
    driver.deliver(ExpireEvent("s", driver.session.offset, driver.now + 10**10))
    assert driver.session.ended == "expired" and not driver.session.memory.numbered
    assert texts(driver.send(op="replace", messages=[said])) == ["[email 1] [phone 2]"]


def test_inspect_shows_the_placeholders_that_a_worker_sent(tmp_path, capsys):
    turns = [
        {"message": user("a@example.com"), "knowledge": [{"text": "b@example.com"}]},
        {"message": assistant("Noted.")},
        {"message": user("c@example.com a@example.com"), "knowledge": [{"text": "d@example.com"}]},
    ]
    driver = Driver(**ALL)
    assert texts([driver.send(**turn) for turn in turns][-1])[-1].endswith("[email 4] [email 2]")
    (file := tmp_path / "turns.jsonl").write_text("\n".join(json.dumps({"session_id": "s", **one}) for one in turns))
    assert main(["inspect", "s", "--file", str(file), "--json", "--set", 'redact_personal=["email"]']) == 0
    shown = capsys.readouterr().out
    assert json.loads(shown)["messages"][-1]["text"] == "[email 4] [email 2]" and "example.com" not in shown
