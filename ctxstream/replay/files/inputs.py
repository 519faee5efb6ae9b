"""Find the files behind a command's paths: files, folders, and zip archives, which are never unpacked to disk."""

import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import IO

from ctxstream.processors import CtxstreamError
from ctxstream.replay.files.entries import STANDARD_INPUT, FileEntry, read_entries
from ctxstream.streams.system.textfile import DAMAGED, DamagedFile, plain_name

Paths = str | Path | Sequence[str | Path]
_ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".traj", ".zip")
_MAX_UNPACKED_BYTES = 4 * 2**30
_MAX_EXPANSION, _HARMLESS_BYTES = 100, 64 * 2**20
_READ_IN_PIECES = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # `zipfile` inflates the other methods without a limit.
_BROKEN = (*DAMAGED, RuntimeError, ValueError, OverflowError)  # An unknown version or a password, a name, an offset.


class LineOfFile(int):
    """Where there are several files, a line's number reads `3 of chats.jsonl` in a message."""

    file: str

    def __str__(self) -> str:
        return f"{self:d} of {self.file}"


def _as_list(paths: Paths) -> list[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths)


def name_of(paths: Paths) -> str:
    first, *others = _as_list(paths)
    return (STANDARD_INPUT if str(first) == "-" else str(first)) + (f" and {len(others):,} more" if others else "")


def is_among(output: str | Path, paths: Paths) -> bool:
    """Tell whether a file that is about to be written would also be read."""
    written = Path(output).resolve()
    return any(
        written.is_relative_to(path) and _may_hold_chats(written.relative_to(path))
        if path.is_dir()
        else path == written or (path.exists() and written.exists() and path.samefile(written))
        for path in (Path(one).resolve() for one in _as_list(paths))
    )


def inputs(paths: Paths, skipped: Counter[str]) -> Iterator[tuple[Iterator[FileEntry], bool]]:
    """Yield each file's entries, which must be read before the next file's, and whether the user named that file.

    A folder stands for the data files and archives in it at any depth, in order of their names.
    """
    given = _as_list(paths)
    for path in given:
        if str(path) != "-" and not Path(path).exists():  # Before any other file is played.
            raise CtxstreamError(f"cannot read {path}: No such file or directory")
    for path in given:
        is_named = str(path) == "-" or not Path(path).is_dir()
        for file in [path] if is_named else _in_folder(Path(path), skipped):
            if str(file) != "-" and _is_zip(Path(file)):
                yield from ((_naming_their_file(entries), False) for entries in _members(Path(file), skipped))
            else:
                entries = read_entries(file)
                yield entries if is_named and len(given) == 1 else _naming_their_file(entries), is_named


def _in_folder(folder: Path, skipped: Counter[str]) -> Sequence[str | Path]:
    files = [one for one in folder.rglob("*") if one.is_file() and not _is_hidden(one.relative_to(folder))]
    wanted = sorted(one for one in files if _may_hold_chats(one.relative_to(folder)))
    skipped["file in no known format"] += len(files) - len(wanted)
    return wanted


def _naming_their_file(entries: Iterator[FileEntry]) -> Iterator[FileEntry]:
    for entry in entries:
        line = LineOfFile(entry.line)
        line.file = entry.file
        yield entry._replace(line=line)


def _may_hold_chats(path: PurePath) -> bool:
    return not _is_hidden(path) and plain_name(path).endswith(_ENDINGS)


def _is_hidden(path: PurePath) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _is_zip(path: Path) -> bool:
    """An archive is known by its first bytes or, if those are damaged, by its name and its last bytes."""
    try:
        if not path.is_file():  # A pipe cannot be read twice.
            return False
        with path.open("rb") as file:
            return file.read(4) == b"PK\3\4" or (path.suffix.lower() == ".zip" and zipfile.is_zipfile(file))
    except OSError:
        return False


def _members(path: Path, skipped: Counter[str]) -> Iterator[Iterator[FileEntry]]:
    """Yield the entries of each data file. From a chat service's export, take only the conversations."""
    try:
        with zipfile.ZipFile(path) as archive:
            wanted = [one for one in archive.infolist() if not one.is_dir() and _may_hold_chats(PurePath(one.filename))]
            wanted = [one for one in wanted if PurePath(one.filename).match("conversations*.json")] or wanted
            size = sum(member.file_size for member in wanted)  # `zipfile` never gives more than a member declares.
            if size > min(_MAX_UNPACKED_BYTES, max(_HARMLESS_BYTES, _MAX_EXPANSION * path.stat().st_size)):
                cause = f"it would unpack to {size / 2**20:,.0f} MiB"
                raise CtxstreamError(f"{path} is too large: {cause}; unpack it yourself")
            for member in sorted(wanted, key=lambda one: one.filename):
                if (name := f"{path}/{member.filename}").lower().endswith(".zip"):
                    skipped["archive inside an archive"] += 1
                else:
                    yield read_entries(name, partial(_open, archive, member, name))
    except _BROKEN as error:
        raise DamagedFile(f"cannot read {path}: {error}") from None


def _open(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> IO[bytes]:
    if member.compress_type not in _READ_IN_PIECES:
        raise CtxstreamError(f"cannot read {name}: it is not compressed with deflate; unpack it yourself")
    try:
        return archive.open(member)
    except _BROKEN as error:
        raise DamagedFile(f"cannot read {name}: {error}") from None
