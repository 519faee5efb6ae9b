"""Replay a log of calls at two sizes, and two files that unpack to far too much: `make bench-files`."""

import argparse
import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import IO, NamedTuple

CALLS_A_CHAT, CHATS_AT_ONCE = 10, 50
MEGABYTE = 10**6
MOST_GROWTH = 1.5


class Ran(NamedTuple):
    status: int
    output: str
    seconds: float
    """Of CPU."""
    megabytes: float

    def row(self, name: str, result: str) -> str:
        return f"| {name} | {result} | {self.seconds:.1f} | {self.megabytes:.0f} |"


def call(chat: int, number: int) -> dict:
    """A chat's call of this number, which repeats its history."""
    *history, answer = (
        {"role": ("user", "assistant")[n % 2], "content": f"Firing {chat}, note {n}: the glaze ran a little. " * 25}
        for n in range(2 * number + 2)
    )
    return {"request": {"model": "m", "messages": history}, "response": {"choices": [{"message": answer}]}}


def write_log(path: Path, size: int) -> int:
    """Interleaves the calls of many chats, with no session ids. Returns the number of chats."""
    chats = 0
    with path.open("w") as log:
        while log.tell() < size:
            for number, chat in itertools.product(range(CALLS_A_CHAT), range(chats, chats + CHATS_AT_ONCE)):
                print(json.dumps(call(chat, number)), file=log)
            chats += CHATS_AT_ONCE
    return chats


def write_endless_value(file: IO[bytes] | gzip.GzipFile, size: int) -> None:
    file.write(b'{"messages": "')
    file.writelines(itertools.repeat(b"x" * MEGABYTE, size // MEGABYTE))


def replay(path: Path) -> Ran:
    command = [sys.executable, "-m", "ctxstream", "replay", path, "--jobs", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Ran(os.waitstatus_to_exitcode(status), output, usage.ru_utime + usage.ru_stime, peak / MEGABYTE)


def measure_logs(folder: Path, size: int) -> None:
    peaks = []
    for part in (size // 4, size):
        chats = write_log(folder / "calls.jsonl", part)
        ran = replay(folder / "calls.jsonl")
        figures = json.loads(ran.output)
        if (figures["sessions"], figures["new"]["requests"], figures["new"]["errors"]) != (
            chats,
            chats * CALLS_A_CHAT,
            0,
        ):
            sys.exit("the log was not read as its conversations")
        print(ran.row(f"A log of {part // MEGABYTE:,} MB", f"{chats:,} conversations"), flush=True)
        peaks.append(ran.megabytes)
    if peaks[1] > MOST_GROWTH * peaks[0]:
        sys.exit("memory grew with the log")


def measure_archives(folder: Path, size: int) -> None:
    zipped, gzipped = folder / "export.zip", folder / "export.json.gz"
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("conversations.json", "w") as file:
        write_endless_value(file, size)
    with gzip.open(gzipped, "wb") as stream:
        write_endless_value(stream, size)
    for name, path in (("zip", zipped), ("gzip file", gzipped)):
        ran = replay(path)
        if ran.status != 2:
            sys.exit(f"the {name} was not refused")
        print(ran.row(f"A {name} of one value of {size // MEGABYTE:,} MB", "Refused"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size = parser.parse_args().megabytes * MEGABYTE
    print("| File | Result | CPU seconds | Peak memory, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        measure_archives(Path(folder), size)
        measure_logs(Path(folder), size)


if __name__ == "__main__":
    main()
