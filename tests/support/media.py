"""Small, valid files of each kind that a message can hold, and a tokenizer."""

import base64
import io
import json
import wave
import zipfile

import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def encoded(content):
    return base64.b64encode(content).decode()


def pdf(pages):
    """A compressed PDF. Each page is a list of lines."""
    writer = pypdf.PdfWriter()
    font = _dictionary(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for lines in pages:
        page, stream = writer.add_blank_page(612, 792), DecodedStreamObject()
        stream.set_data(f"BT /F1 10 Tf 12 TL 40 760 Td {' '.join(f'({line}) Tj T*' for line in lines)} ET".encode())
        page[NameObject("/Resources")] = _dictionary(Font=_dictionary(F1=font))
        page.replace_contents(stream.flate_encode())
    return _written(writer.write)


def wav(seconds):
    def write(file):
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 1, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(8000 * seconds))

    return _written(write)


def docx(paragraphs):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            body = "".join(f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>" for text in paragraphs)
            archive.writestr("word/document.xml", f"<w:document><w:body>{body}</w:body></w:document>")

    return _written(write)


def byte_tokenizer(folder):
    """The path of a new `tokenizer.json` for which every byte is a token."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    return str(folder / "tokenizer.json")


def _dictionary(**items):
    return DictionaryObject({NameObject(f"/{name}"): value for name, value in items.items()})


def _written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()
