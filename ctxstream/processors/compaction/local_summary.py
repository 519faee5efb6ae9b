"""Write the local summary. It needs no model, and the same messages always give the same text."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, filterfalse
from operator import attrgetter

from ctxstream.processors.compaction.selection import readings
from ctxstream.processors.compaction.words import fingerprint, identifiers, plain_text, without_middle, words
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.purposes import Reading, argument_values, typed_text
from ctxstream.processors.ledger.shorten import Result, results_in
from ctxstream.processors.ledger.summary import ROUTINE, by_worth, fitted, summary_body
from ctxstream.processors.messages.failures import output_lines
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.pausing import may_pause, with_pauses
from ctxstream.processors.settings.texts import fill
from ctxstream.processors.state.memory import Item, Summary

# An identifier that someone chose to use is likelier to be needed again than one that a tool happened to print.
_USER_WEIGHT, _CALL_WEIGHT, _ASSISTANT_WEIGHT, _RESULT_WEIGHT = 4.0, 3.0, 2.0, 1.0
_MOST_WEIGHT = 8.0
_VALUE_SHARE = 0.25
_SPEAKER_OR_TOOL = re.compile(r"^#\S+ [\w-]+")
_FIELD_NAME_OR_TIME = re.compile(r'"(?:[A-Za-z_]++":(?! ?\d)|[\d-]*+T?\d*+:[\d:.+Z-]++")')
"""Neither says anything without its record. The key of a number may be a name, as in a table of prices."""
_JSON_VALUE = re.compile(r': ?"([^"\\]{3,32})"')
_LINE_OF_FILE = re.compile(r"\.\w+-\d+-")

_DISTINCT, _ROUTINE_SHARE, _COMPARED_CHARACTERS = 2.0, 0.7, 400
_FINDING_WEIGHT, _FAILURE_WEIGHT, _CHANGE_WEIGHT = 4.0, 3.0, 0.5
"""A change weighs little among the calls, since the list of changed files names it too."""
_NOTE_SHARE, _SHORTEST_NOTE_TOKENS, _SHORTEST_REMARK = 0.08, 50, 80
_LONGEST_VALUE, _LONGEST_ARGUMENTS, _LONGEST_OUTCOME, _LONGEST_MESSAGE = 100, 240, 80, 100_000


class SummaryWriter:
    """Adds to a summary what leaves the request. The ledger already shows the request without it."""

    def __init__(self, ledger: Ledger, earlier: Summary, for_words: int, for_record: int) -> None:
        self._ledger, self._earlier, self._texts = ledger, earlier, ledger.state.settings.texts
        self._for_words, self._for_record = for_words, for_record
        self._said, self._notes, self._files = list(earlier.said), list(earlier.notes), list(earlier.files)
        self._calls = {call.subject or call.text: call for call in earlier.calls}
        self._index = {item.text: item for item in earlier.identifiers}

    def add_exchange(self, entry: Entry, cleared_before: Collection[int]) -> None:
        """Record an exchange that is no longer shown. Its results that were cleared earlier are in the index."""
        own, messages = readings(self._ledger, entry), self._ledger.messages(entry)
        found, own[0].identifiers = own[0].identifiers, {}
        for message in messages:
            if message.origin.kind not in ("tool", "added"):
                self._add_message(message, own[0])
                self._add_identifiers(_texts_in(message), entry.end, found)
        for result in results_in(messages, entry.exchange) if entry.is_tool_use else ():
            self._add_call(result, own[min(result.place + 1, len(own) - 1)], entry.end)
            if result.place not in cleared_before:
                self._add_identifiers(_texts_in(result.message), entry.end, found)

    def add_results(self, entry: Entry, calls: Collection[int]) -> None:
        """Index the results of these calls, which are now placeholders."""
        found = readings(self._ledger, entry)[0].identifiers
        for result in results_in(self._ledger.messages(entry), entry.exchange):
            if result.place in calls:
                self._add_identifiers(_texts_in(result.message), entry.end, found)

    def add_changed_files(self, entry: Entry) -> None:
        """List a file only if no transform has masked its name, since readings are of the stored messages."""
        if files := [file for one in readings(self._ledger, entry) if one.purpose == "change" for file in one.files]:
            calls = [call for message in self._ledger.messages(entry) for call in message.tool_calls]
            text = "\n".join(value for call in calls for _, value in argument_values(call))
            self._files += [Item(file, entry.end, 1.0) for file in files if file in text]

    def summary(self) -> Summary:
        """Return the summary, cut to its size. It leaves out what the request shows elsewhere."""
        ledger, earlier = self._ledger, self._earlier
        shown = [message for entry in ledger.shown for message in entry.shown.messages if message.origin.kind != "tool"]
        repeated = {fingerprint(message.text) for message in with_pauses(shown)}
        positions = {message.origin.position for message in shown} | {entry.end for entry in ledger.shown}

        def once(items: Iterable[Item]) -> tuple[Item, ...]:
            gone = [item for item in items if item.subject not in repeated and item.position not in positions]
            gone.sort(key=attrgetter("position"))
            return tuple({item.subject or item.text: item for item in gone}.values())

        whole = earlier._replace(
            notes=once(self._notes),
            calls=once(self._calls.values()),
            identifiers=tuple(self._index.values()),
            said=_weighed(once(self._said)),
            files=tuple({item.text: item for item in reversed(self._files)}.values()),
            lost=tuple(item for item in earlier.lost if item.position not in positions),
        )
        return fitted(whole, self._for_words, self._for_record, ledger.target, self._missing_identifiers)

    def _missing_identifiers(self, sections: Summary) -> Iterator[Item]:
        """Rank the identifiers that neither the summary's other sections nor the rest of the request show."""
        earlier, kept = self._earlier, {*sections.said, *sections.notes, *sections.calls}
        # Those of an item that the summary held whole have needed no place in the index until now.
        for items, weight in (
            (earlier.said, _USER_WEIGHT),
            (earlier.notes, _ASSISTANT_WEIGHT),
            (earlier.calls, _CALL_WEIGHT),
            (earlier.results, _RESULT_WEIGHT),
        ):
            for item in filterfalse(kept.__contains__, items):
                self._add_identifiers([(_SPEAKER_OR_TOOL.sub("", item.text, 1), weight)], item.position, {})
        texts = [summary_body(sections, self._texts)]
        names = identifiers(texts[0])
        for entry in with_pauses(self._ledger.shown):
            own = readings(self._ledger, entry)[0]
            shown = [text for message in entry.shown.messages for text, _ in _texts_in(message)]
            own.identifiers = {text: _identifiers_in(text, own.identifiers) for text in shown}
            texts += shown
            names += own.identifiers.values()
        return missing_from("\n".join(texts), set(" ".join(names).split()), by_worth(self._index.values()))

    def _add_identifiers(self, texts: Iterable[tuple[str, float]], position: int, found: Mapping[str, str]) -> None:
        """Index the identifiers in these texts, and the short string values of any JSON in them."""
        for text, own in texts:
            may_pause()
            weights: dict[str, float] = {}
            if '":' in text:
                text = _FIELD_NAME_OR_TIME.sub(":", text)
                weights = {f'"{one}"' if " " in one else one: own * _VALUE_SHARE for one in _JSON_VALUE.findall(text)}
            weights |= dict.fromkeys(_identifiers_in(text, found).split(), own)
            for name, weight in weights.items():
                if item := self._index.get(name):
                    total = min(item.weight + weight, _MOST_WEIGHT)
                    self._index[name] = Item(name, max(position, item.position), total)
                elif not _LINE_OF_FILE.search(name):
                    self._index[name] = Item(name, position, weight)

    def _add_message(self, message: Message, reading: Reading) -> None:
        position, text = message.origin.position, plain_text(message.replace(tool_calls=())).strip()
        heading = f"#{position} {message.name or message.role}: "
        if reading.is_typed or reading.purpose == "instructions":
            if reading.purpose == "words" and isinstance(message.content, str):
                text = typed_text(message, self._ledger.state.settings.conventions).strip() or text
            self._add_words(heading, text, position)
        elif text and not (message.tool_calls and len(text) < _SHORTEST_REMARK):
            is_finding = reading.purpose in ("answer", "delegation") and not message.tool_calls
            self._add_note(heading, text, position, _FINDING_WEIGHT if is_finding else 1.0)

    def _add_call(self, result: Result, reading: Reading, position: int) -> None:
        call, text = result.call, result.message.text.strip()
        heading = f"{result.id} {call.name}({_arguments(call, reading)}) → " if call else f"{result.id} tool → "
        if reading.purpose == "words" or (reading.purpose == "instructions" and len(text) > _LONGEST_OUTCOME):
            self._add_words(heading, text, position)
        elif reading.purpose == "delegation" and len(text) > _LONGEST_OUTCOME:
            self._add_note(heading, text, position, _FINDING_WEIGHT)
        else:
            failure, subject = result.failure(), fingerprint(f"{call.name} {call.arguments}" if call else text)
            outcome = self._outcome(result.message.text) if failure is None else fill(self._texts.failed, error=failure)
            weight = _CHANGE_WEIGHT if reading.purpose == "change" else 1.0 if failure is None else _FAILURE_WEIGHT
            earlier = self._calls.pop(subject, None)
            weight = min(weight + (earlier.weight if earlier else 0), _FINDING_WEIGHT)
            self._calls[subject] = Item(heading + outcome, position, weight, subject)

    def _add_words(self, heading: str, text: str, position: int) -> None:
        ends = without_middle(text, _LONGEST_MESSAGE, self._texts.cut_mark)
        self._said.append(Item(heading + ends, position, _DISTINCT, fingerprint(text)))

    def _add_note(self, heading: str, text: str, position: int, weight: float) -> None:
        tokens = max(int(self._for_record * _NOTE_SHARE * weight / _FINDING_WEIGHT), _SHORTEST_NOTE_TOKENS)
        ends = self._ledger.target.counter.clip(text, tokens, self._texts.cut_mark)
        self._notes.append(Item(heading + ends, position, weight, fingerprint(text)))

    def _outcome(self, text: str) -> str:
        """The model gets a short output itself, and a long one's size. It is never told "done", which none proves."""
        if len(text) < 4 * _LONGEST_OUTCOME:
            lines = output_lines(text)
            if (output := "\n".join(lines)) in text and len(output) <= _LONGEST_OUTCOME:
                return output or self._texts.empty_result
        return fill(self._texts.long_result, characters=len(text))


def _arguments(call: ToolCall, reading: Reading) -> str:
    """A change is known by its files. Of any other call, a lone argument needs no name."""
    values = [(name, value.strip()) for name, value in argument_values(call)]
    if reading.purpose == "change":
        return ", ".join(file for file in reading.files if any(file in value for _, value in values))
    written = [(f"{name}=" if len(values) > 1 else "") + _ends(value, _LONGEST_VALUE) for name, value in values]
    return _ends(", ".join(written), _LONGEST_ARGUMENTS)


def _ends(text: str, characters: int) -> str:
    """Put the text on one line. A long one loses its middle, since a path is best known by its end."""
    line = text.partition("\n")[0]
    line += "…" if line != text else ""
    return line if len(line) <= characters else f"{line[: characters // 2]}…{line[-characters // 2 :]}"


def _weighed(said: Sequence[Item]) -> tuple[Item, ...]:
    """A message is routine if nearly all of its words are in several others too. That needs no list of cue words."""
    starts = (item.text[:_COMPARED_CHARACTERS].partition(": ")[2] for item in with_pauses(said))
    vocabularies = [set(words(start)) for start in starts]
    common = {word for word, uses in Counter(chain.from_iterable(vocabularies)).items() if uses > 2}
    weights = [ROUTINE if len(own & common) > _ROUTINE_SHARE * len(own) else _DISTINCT for own in vocabularies]
    return tuple(Item(one.text, one.position, weight, one.subject) for one, weight in zip(said, weights, strict=True))


def _texts_in(message: Message) -> list[tuple[str, float]]:
    """Return the message's text and the values of its calls, each with the weight that it gives an identifier."""
    weight = {"user": _USER_WEIGHT, "assistant": _ASSISTANT_WEIGHT}.get(message.origin.kind, _RESULT_WEIGHT)
    values = "\n".join([value for call in message.tool_calls for _, value in argument_values(call)])
    return [(text, own) for text, own in ((message.text, weight), (values, _CALL_WEIGHT)) if text]


def _identifiers_in(text: str, found: Mapping[str, str]) -> str:
    return found[text] if text in found else " ".join(identifiers(text))


def missing_from(text: str, names: set[str], index: Iterable[Item]) -> Iterator[Item]:
    """An identifier is present only among the text's `names`, so that JOB-10 is not taken for the start of JOB-101.

    Any other value needs a search of the text, which is made only when the reader gets as far as that item.
    """
    missing = [item for item in index if item.text not in names]
    are_names, values = set(identifiers(" ".join([item.text for item in missing]))), set(_JSON_VALUE.findall(text))
    unquoted = ((item, item.text.strip('"')) for item in missing)
    return (item for item, value in unquoted if item.text in are_names or not (value in values or value in text))
