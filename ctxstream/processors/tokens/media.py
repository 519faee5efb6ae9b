"""Measure inline media: an image's size, a PDF's pages, a recording's length. No URL is ever fetched."""

import logging
import re
import zlib
from base64 import urlsafe_b64decode
from io import BytesIO
from urllib.parse import unquote_to_bytes
from zipfile import BadZipFile, ZipFile

import imagesize

_IMAGE_HEADER_CHARACTERS = 2**19  # A JPEG's size follows its metadata, which can be long.
_LINK = re.compile(r"[\w+.-]{1,20}://")
_TAGS = re.compile(r"(?:<[^<>]*>)+")
_SAMPLED_PAGES, _SAMPLED_MEMBERS, _SAMPLED_MARKUP_BYTES = 6, 8, 2**17
_PDF_LIMITS = {
    "zlib_maximum_output_length": 2**22,
    "stream_parsing_work_maximum_count": 50_000,
    "xform_maximum_invocations_per_extraction": 20,
}

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # It remarks on every flaw of a user's file.


def inline_bytes(data: str) -> bytes | None:
    """The content of a `data:` URL, or of base64 in either alphabet. None for a link, or for broken base64."""
    if data.startswith("data:"):
        header, _, data = data.partition(",")
        if not header.endswith(";base64"):
            return unquote_to_bytes(data)
    try:
        return None if _LINK.match(data) else urlsafe_b64decode(data + "==") or None
    except ValueError:
        return None


def image_size(data: str) -> tuple[int, int] | None:
    """The width and height of an inline image, from its header. None for anything else."""
    start = data[: _IMAGE_HEADER_CHARACTERS + data.find(",", 0, 200) + 1]
    width, height = imagesize.get(BytesIO(inline_bytes(start) or b""))
    return (width, height) if min(width, height) > 0 else None


def pdf_pages(content: bytes) -> tuple[int, list[str | None]] | None:
    """The number of pages, and the text of a few spread evenly through the file. None if it cannot be opened.

    Extracting text is slow, hence the sample. A page that is damaged or too complex has None for its text.
    """
    import pypdf  # Here, since it is slow to import and most sessions have no PDF.

    def text_of(page: pypdf.PageObject) -> str | None:
        try:
            return page.extract_text()
        except Exception:  # pypdf raises all kinds on a damaged file.
            return None

    with pypdf.apply_configuration(None, **_PDF_LIMITS):
        try:
            pages = list(pypdf.PdfReader(BytesIO(content)).pages)
        except Exception:
            return None
        sampled = min(len(pages), _SAMPLED_PAGES)
        texts = [text_of(pages[(2 * index + 1) * len(pages) // (2 * sampled)]) for index in range(sampled)]
    return (len(pages), texts) if pages else None


def duration(content: bytes) -> float | None:
    """The seconds of a WAV, MP3, Ogg, FLAC, AIFF or MP4 recording. None for anything else."""
    from tinytag import TinyTag, TinyTagException

    try:
        return TinyTag.get(file_obj=BytesIO(content), tags=False).duration or None
    except TinyTagException:
        return None


def office_text(content: bytes) -> tuple[str, float] | None:
    """Text from the XML inside an office document, and how many times as much there is. None for anything else."""
    try:
        with ZipFile(BytesIO(content)) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".xml") and member.file_size]
            largest = sorted(members, key=lambda member: -member.file_size)[:_SAMPLED_MEMBERS]
            sample = b"".join(archive.open(member).read(_SAMPLED_MARKUP_BYTES) for member in largest)
    except (BadZipFile, ValueError, RuntimeError, EOFError, OSError, zlib.error):
        return None
    text = _TAGS.sub(" ", sample.decode(errors="replace"))
    return (text, sum(member.file_size for member in members) / len(sample)) if sample else None
