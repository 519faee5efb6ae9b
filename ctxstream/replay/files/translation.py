"""Give the input of any known format as entries in ctxstream's own, in one pass. Calls are joined at the end."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby, islice
from operator import itemgetter

from ctxstream.processors import ConfigError, CtxstreamError
from ctxstream.replay.files.call_log import CallLog
from ctxstream.replay.files.entries import STANDARD_INPUT, FileEntry, is_message, joined
from ctxstream.replay.files.inputs import Paths, inputs, name_of
from ctxstream.replay.files.own_format import entry_misfit, is_conversation, messages_misfit, misreading, tidied
from ctxstream.replay.files.readers import all_readers, reader_of
from ctxstream.replay.files.readers.base import Chat, FileReader, LoggedCall, Malformed, OwnFormat
from ctxstream.streams.records.turn import Turn
from ctxstream.streams.system.terminal import counted, note, warn
from ctxstream.streams.system.textfile import DamagedFile

_Recognized = Iterator[tuple[type[FileReader], FileEntry]]
_MAX_UNKNOWN_FIRST_ENTRIES = 100
_MAX_MODELS, _MAX_MODEL_LENGTH = 3, 80
_OF_ANOTHER_SHAPE = (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)
_NOT_IN_THE_LOG = "earlier history that only the model API has"


class _UnknownFormat(CtxstreamError):
    """No entry at the start of a file bears the mark of a format."""


class Translation:
    """Iterate over it once. Each bad entry gets a warning, and a note at the end says what was found."""

    def __init__(self, paths: Paths, format: str | None, *, as_histories: bool = False) -> None:
        """With `as_histories`, each request stays an entry of its own, and nothing on standard input is held back."""
        self._named = None if format is None else all_readers().get(format)
        if format is not None and not self._named:
            raise ConfigError(f"--format: expected one of {', '.join(all_readers())}")
        self._paths, self._as_histories = paths, as_histories
        self._labels, self._models = dict[str, None](), dict[str, None]()
        self._skipped = Counter[str]()
        self._entries = self._conversations = self._calls = 0

    def __iter__(self) -> Iterator[FileEntry]:
        """Entries that were already in our format may be invalid."""
        for entry in self._all():
            self._entries += 1
            self._conversations += self._as_histories or (not entry.problem and is_conversation(entry.fields))
            yield entry
        if not self._entries and (self._labels or self._skipped.total() or not self._as_histories):
            account = f" ({self._account()})" if self._labels else ""
            raise CtxstreamError(f"{name_of(self._paths)} holds no turns or conversations{account}; {_known()}")
        if self._labels.keys() - {OwnFormat.label} or self._skipped.total():
            note(f"{name_of(self._paths)}: {self._account()}")

    def _account(self) -> str:
        skipped = ", ".join(f"{kind} ({count:,})" for kind, count in self._skipped.items() if count)
        calls = f" from {counted(self._calls, 'call')}" if self._calls else ""
        clauses = (
            self._labels and f"read as {', '.join(self._labels)}",
            counted(self._conversations, "conversation") + calls,
            self._models and f"recorded with {', '.join(self._models)}",
            skipped and f"skipped: {skipped}",
        )
        return "; ".join(map(str, filter(None, clauses)))

    def _all(self) -> Iterator[FileEntry]:
        """Conversations made of calls come last, since any later call may continue them."""
        log = CallLog(self._skipped)
        for entries, is_named in inputs(self._paths, self._skipped):
            for kind, run in groupby(self._unless_foreign(entries, is_named), itemgetter(0)):
                alike = map(itemgetter(1), run)
                yield from map(self._own, alike) if kind is OwnFormat else self._read(kind, alike, log)
        for chat in log.chats():
            yield from self._as_entry(chat)

    def _unless_foreign(self, entries: Iterator[FileEntry], is_named: bool) -> _Recognized:
        """A folder or an archive may hold files of any other kind."""
        try:
            return _recognized(entries, self._named, self._as_histories)
        except CtxstreamError as error:
            if is_named or isinstance(error, DamagedFile):
                raise
            if not isinstance(error, _UnknownFormat):
                warn(str(error))
            self._skipped["file in no known format"] += 1
            return iter(())

    def _own(self, entry: FileEntry) -> FileEntry:
        """Messages with no id are another tool's, such as a fine-tuning file, though we read them as our own."""
        if not self._named and (problem := misreading(entry.value)):
            if not self._as_histories:
                raise CtxstreamError(f"{entry.place}: {problem}")
            entry = entry._replace(problem=problem)
        is_bare = entry.fields.keys() & {"messages", "id", "session_id"} == {"messages"}
        self._labels["lists of messages" if is_bare else OwnFormat.label] = None
        return entry

    def _read(self, kind: type[FileReader], entries: Iterator[FileEntry], log: CallLog) -> Iterator[FileEntry]:
        self._labels[kind.label] = None
        reader = kind(self._skipped)
        for entry in entries:
            reader.line = entry.line
            if self._as_histories and reader.name == "requests":
                yield from self._request_alone(kind(Counter()), entry)
                continue
            with self._tolerating(entry.place, reader):
                if entry.fault:
                    raise Malformed(entry.fault)
                for part in reader.split(entry.fields):
                    with self._tolerating(entry.place, reader):
                        yield from self._entries_of(reader.read(part), entry.line, log)
        with self._tolerating(entry.file, reader):
            yield from self._entries_of(reader.rest(), entry.line, log)

    def _entries_of(self, items: Iterable[Chat | LoggedCall], line: int, log: CallLog) -> Iterator[FileEntry]:
        """Yield each whole conversation at once, and keep each call in the log until all are known."""
        for item in items:
            item.line = item.line or line
            self._note_model(item)
            if isinstance(item, Chat):
                yield from self._as_entry(item)
            else:
                self._skipped[_NOT_IN_THE_LOG] += not log.add(item)
                self._calls += 1

    def _request_alone(self, reader: FileReader, entry: FileEntry) -> Iterator[FileEntry]:
        """An entry that is not a request is passed on, so that it gets an error reply."""
        with suppress(*_OF_ANOTHER_SHAPE):
            for item in () if entry.fault else reader.read(entry.fields):
                self._note_model(item)
                if isinstance(item, LoggedCall):
                    self._skipped[_NOT_IN_THE_LOG] += bool(item.follows)
                    item = Chat(item.session or item.name, item.messages, item.tools)
                item.line = entry.line
                return self._as_entry(item)
        return iter([entry])

    def _note_model(self, item: Chat | LoggedCall) -> None:
        if item.model and isinstance(item.model, str) and len(self._models) < _MAX_MODELS:
            self._models[item.model[:_MAX_MODEL_LENGTH]] = None

    def _as_entry(self, chat: Chat) -> Iterator[FileEntry]:
        fields = {"id": chat.name, "messages": chat.messages, "tools": chat.tools}
        entry = tidied(FileEntry(name_of(self._paths), chat.line, fields, turn_fields=chat.turn_fields))
        if not chat.messages:
            self._skipped["empty conversation"] += 1
        elif problem := messages_misfit(chat.messages):
            warn(f"{entry.file}, line {entry.line}: {problem}")
            self._skipped["unreadable conversation"] += 1
        else:
            yield entry

    @contextmanager
    def _tolerating(self, place: str, reader: FileReader) -> Iterator[None]:
        """Readers index into an entry without checking it. One of another shape is named, and the rest go on."""
        try:
            yield
        except _OF_ANOTHER_SHAPE as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "a field has another type"
            problem = error if isinstance(error, Malformed) else f"not in the format {reader.name}: {cause}"
            warn(f"{place}: {problem}")
            self._skipped["malformed entry"] += 1


def _recognized(entries: Iterator[FileEntry], named: type[FileReader] | None, as_histories: bool) -> _Recognized:
    """Pair each entry with the reader that was named, or else with that of the format whose mark it bears.

    The first entries are held back until one shows a mark, so that a file of another kind is refused whole. Histories
    on standard input are not held back, since their sender may be waiting for each answer.
    """
    leading = []
    for entry in islice(entries, _MAX_UNKNOWN_FIRST_ENTRIES):
        leading.append(entry)
        is_awaited = as_histories and entry.file == STANDARD_INPUT
        if first := named or reader_of(entry.value) or (OwnFormat if is_awaited else None):
            found = _with_readers(chain(leading, entries), first, is_fixed=bool(named) or first.owns_file)
            return found if named or is_awaited or first is not OwnFormat else _from_first_fit(found, as_histories)
    if leading:
        raise _UnknownFormat(f"{leading[0].place}: {leading[0].fault or 'not recognised'}; {_known()}")
    return iter(())


def _with_readers(entries: Iterator[FileEntry], reader: type[FileReader], is_fixed: bool) -> _Recognized:
    """An entry with no mark goes with the one before it. Bare messages, one a line, are one conversation."""
    gathers = not reader.owns_file
    for is_bare, run in groupby(entries, lambda entry: gathers and is_message(entry.value)):
        for entry in [joined(list(run))] if is_bare else run:
            reader = reader if is_fixed else reader_of(entry.value) or reader
            yield reader, tidied(entry) if reader is OwnFormat else entry


def _from_first_fit(found: _Recognized, as_histories: bool) -> _Recognized:
    """Hold entries back until one is valid in our format, or is a turn on standard input, which awaits its reply."""
    leading, problems = [], []
    for reader, entry in islice(found, _MAX_UNKNOWN_FIRST_ENTRIES):
        leading.append((reader, entry))
        # One unknown field may be a typing error. More of them suggest another tool's record.
        is_turn = "session_id" in entry.fields and len(entry.fields.keys() - Turn.model_fields.keys()) <= 1
        is_awaited = is_turn and entry.file == STANDARD_INPUT
        if reader is not OwnFormat or is_awaited or not (problem := entry_misfit(entry, as_histories)):
            return chain(leading, found)
        problems.append(f"{entry.place}: {problem}")
    raise CtxstreamError(f"{problems[0]}. No entry is a valid turn or conversation; {_known()}")


def _known() -> str:
    return f"the known formats are {', '.join(all_readers())}"
