"""Measure inline media: an image's size, a PDF's pages, a recording's length. No URL is ever fetched."""

import logging
import re
from base64 import urlsafe_b64decode
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import BytesIO
from urllib.parse import unquote_to_bytes
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from ctxstream.processors.pausing import may_pause

_IMAGE_HEADER_CHARACTERS = (2**12, 2**19)  # A JPEG's size follows its metadata, which can be long.
_LINK = re.compile(r"[\w+.-]{1,20}://")
_TAGS = re.compile(r"(?:<[^<>]*>)+")
_LEGIBLE = re.compile(rb"[ -~]{12,}")
_SAMPLED_PAGES, _SAMPLED_MEMBERS, _SAMPLED_MARKUP_BYTES = 6, 8, 2**17
_FEWEST_BYTES_PER_SECOND = 250
"""No codec needs less for speech, so a header that claims a longer recording is wrong."""
_PDF_CATALOG = re.compile(rb"\b(\d{1,9} \d{1,5}) obj(?:(?!endobj).){0,500}?/Type\s{0,9}/Catalog", re.DOTALL)
_PDF_END = b"\ntrailer\n<</Root %b R>>\nstartxref\n0\n%%%%EOF\n"
"""With this ending, pypdf rebuilds the index of a file that has lost its own."""
_PDF_PAGE = re.compile(rb"/Type\s{0,9}/Page\b")
_PDF_BARE_STREAM = re.compile(rb"obj\s{0,9}<<(?:/Length\b|/Filter|/FlateDecode|[\s\dR\[\]]){1,80}>>\s{0,9}stream")
"""A page's content is a stream with no type. Encryption hides what a stream holds, but not that."""
_MOST_PAGES_READ = 200  # Extracting text is slow, and one file must not hold up a worker.
_PDF_LIMITS = {
    "zlib_maximum_output_length": 2**22,
    "stream_parsing_work_maximum_count": 50_000,
    "xform_maximum_invocations_per_extraction": 20,
}

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # It remarks on every flaw of a user's file.


def inline_bytes(data: str) -> bytes | None:
    """Decode a `data:` URL, or base64 in either alphabet. A link or broken base64 gives None."""
    if data.startswith("data:"):
        header, _, data = data.partition(",")
        if not header.endswith(";base64"):
            return unquote_to_bytes(data)
    try:
        return None if _LINK.match(data) else urlsafe_b64decode(data + "==") or None
    except ValueError:
        return None


def image_size(data: str) -> tuple[int, int] | None:
    """Read the width and height of an inline image from its header. Anything else gives None."""
    import imagesize  # It loads an HTTP client and an XML parser, which would slow every start.

    for length in _IMAGE_HEADER_CHARACTERS:
        start = data[: length + data.find(",", 0, 200) + 1]
        width, height = imagesize.get(BytesIO(inline_bytes(start) or b""))
        if min(width, height) > 0:
            return width, height
    return None


def pdf_pages(content: bytes) -> tuple[int, list[str | None]]:
    """Return the number of pages, and the text of a few spread evenly through the file.

    Extracting text is slow, hence the sample. A page that is locked, damaged or too complex has None for its text.
    """
    pages, texts = _read_pdf(content, _spread)
    if not pages and (catalog := _PDF_CATALOG.search(content)):
        pages, texts = _read_pdf(content + _PDF_END % catalog[1], _spread)
    return pages or len(_PDF_PAGE.findall(content) or _PDF_BARE_STREAM.findall(content)) or 1, texts or [None]


def pdf_text(content: bytes) -> str | None:
    """Return the text of all pages, or None if the file is damaged, locked or too long, or is a scan."""
    _, texts = _read_pdf(content, lambda pages: range(pages if pages <= _MOST_PAGES_READ else 0))
    return None if None in texts else "\n\n".join(map(str, texts)).strip() or None


def _spread(pages: int) -> list[int]:
    sampled = min(pages, _SAMPLED_PAGES)
    return [(2 * index + 1) * pages // (2 * sampled) for index in range(sampled)]


def _read_pdf(content: bytes, choose: Callable[[int], Iterable[int]]) -> tuple[int, list[str | None]]:
    """Return the number of pages, which is 0 for an unreadable file, and the text of those that are chosen."""
    import pypdf  # Here, since it is slow to import and most sessions have no PDF.

    pages, texts = [], list[str | None]()
    with pypdf.apply_configuration(None, **_PDF_LIMITS):
        with suppress(Exception):  # pypdf raises all kinds on a damaged file.
            pages = list(pypdf.PdfReader(BytesIO(content)).pages)
        for number in choose(len(pages)):
            may_pause()
            try:
                texts.append(pages[number].extract_text())
            except Exception:
                texts.append(None)
    return len(pages), texts


def duration(content: bytes) -> float | None:
    """Return the seconds of a WAV, MP3, Ogg, FLAC, AIFF or MP4 recording, unless its header cannot be right."""
    from tinytag import TinyTag, TinyTagException

    try:
        tag = TinyTag.get(file_obj=BytesIO(content), tags=False)
    except TinyTagException:
        return None
    # A program that writes to a pipe cannot go back to fill in the length, but the size of plain samples gives it.
    seconds, bits_per_second = tag.duration or 0, (tag.samplerate or 0) * (tag.channels or 0) * (tag.bitdepth or 0)
    if content.startswith((b"RIFF", b"FORM")) and bits_per_second:
        by_size = 8 * len(content) / bits_per_second
        seconds = seconds if by_size / 2 < seconds < by_size else by_size
    return seconds if 0 < seconds <= len(content) / _FEWEST_BYTES_PER_SECOND else None


def legible_text(content: bytes) -> str:
    """Find the runs of ASCII or UTF-16 letters in a binary file, such as an old Word document."""
    return b" ".join(_LEGIBLE.findall(content.replace(b"\0", b""))).decode()


def office_text(content: bytes) -> tuple[str, float] | None:
    """Sample the text of an office document, and say how many times as much there is. Other files give None."""
    try:
        with ZipFile(BytesIO(content)) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".xml") and member.file_size]
            # No office format allows other methods, for which `zipfile` unpacks far more than it is asked for.
            readable = [member for member in members if member.compress_type in (ZIP_STORED, ZIP_DEFLATED)]
            largest = sorted(readable, key=lambda member: -member.file_size)[:_SAMPLED_MEMBERS]
            samples = {member: archive.open(member).read(_SAMPLED_MARKUP_BYTES) for member in largest}
    except Exception:  # zipfile raises all kinds on a damaged file.
        return None
    # A member that ended within its sample has shown its real size, whatever the archive's directory says.
    ended = {member: len(read) for member, read in samples.items() if len(read) < _SAMPLED_MARKUP_BYTES}
    sample, size = b"".join(samples.values()), sum(ended.get(member, member.file_size) for member in members)
    return (_TAGS.sub(" ", sample.decode(errors="replace")), size / len(sample)) if sample else None
