"""Read a message's text as sentences, words and identifiers, in English or Chinese, with no model or dictionary."""

import re
import string
import zlib
from itertools import filterfalse

from ctxstream.processors.messages.message import Message
from ctxstream.processors.settings.texts import fill

_CJK = r"\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[^\W_{_CJK}]+")
_SPACE_OUT_SIGNS = {code: " " for code in range(128) if not chr(code).isalnum()}
_CJK_RUN = re.compile(rf"[{_CJK}]+")
_SENTENCE_ENDS = ("! ", "? ", ". ", "。", "！", "？", "；")
_CODE_BLOCK = re.compile(r"```.*?(?:```|$)", re.DOTALL)
_IN_IDENTIFIERS = (string.ascii_letters + string.digits + "_./-").encode()
_SPACE_OUT_THE_REST = bytes(byte if byte in _IN_IDENTIFIERS else ord(" ") for byte in range(256))
_IDENTIFIER = re.compile(r" (?=[A-Za-z.-]*+[0-9_/])(?=[0-9_./-]*+[A-Za-z])([^ ]{4,159}[^ .])\.*+(?= )")

_COMMON = """
a about above after again against all also always am an and any anything are aren as at back be because been before
being below between both but by can cannot could couldn d did didn do does doesn doing don done down during each even
ever every few for from further get gets getting go going got had hasn has have haven having he hello her here hers
herself hey hi him himself his how i if in into is isn it its itself just let like ll lot m make many may me might more
most much must my myself need no nor not now of off oh ok okay on once one only or other our ours out over own please
re really s same say she should so some something still such sure t than thank thanks that the their theirs them
themselves then there these they thing things this those though through to too under until up us ve very want was wasn
way we well were what when where which while who whom whose why will with won would wow yeah yes yet you your yours
yourself
"""
COMMON_WORDS = frozenset(_COMMON.split())
_CJK_FILLER = re.compile(
    "什么|怎么|可以|一个|一下|这个|那个|没有|知道|谢谢|请问|[的了是我你您他她它们吗呢吧啊呀哦嗯也就都和很还这那]"
)


def sentences(text: str) -> list[str]:
    prose = _CODE_BLOCK.sub("\n", text)
    for end in _SENTENCE_ENDS:
        prose = prose.replace(end, end + "\n")
    return [sentence for part in prose.split("\n") if (sentence := part.strip())]


def words(text: str) -> list[str]:
    """Find the meaningful words, in lower case. Scripts without spaces yield overlapping pairs of characters."""
    if text.isascii():
        return list(filterfalse(COMMON_WORDS.__contains__, text.lower().translate(_SPACE_OUT_SIGNS).split()))
    found = list(filterfalse(COMMON_WORDS.__contains__, _WORD.findall(text.lower())))
    for run in _CJK_RUN.findall(_CJK_FILLER.sub(" ", text)):
        found += [run[index : index + 2] for index in range(max(len(run) - 1, 1))]
    return found


def identifiers(text: str) -> list[str]:
    """Find file names, order numbers and symbols: over four characters, with a letter and a digit, `_` or `/`."""
    # Splitting bytes is several times quicker than a pattern, which then sees each distinct run only once.
    runs = dict.fromkeys(filterfalse(bytes.isalpha, text.encode().translate(_SPACE_OUT_THE_REST).split()))
    return _IDENTIFIER.findall(f" {b' '.join(runs).decode()} ")


def fingerprint(text: str) -> str:
    """Hash a text so that its spacing makes no difference."""
    return f"{zlib.crc32(text.encode().translate(None, string.whitespace.encode())):x}"


def without_middle(text: str, characters: int, mark: str) -> str:
    """Keep that many characters of a longer text, and put `mark` between its two ends."""
    if len(text) <= characters:
        return text
    return text[: characters // 2] + fill(mark, characters=len(text) - characters) + text[-characters // 2 :]


def plain_text(message: Message) -> str:
    """Write a message for a reader, with its calls spelled out, its media named and its reasoning left out."""
    if not message.tool_calls and not isinstance(message.content, list):
        return message.content or ""
    media = [f"({part['type'].removesuffix('_url')})" for part in message.parts if part["type"].endswith("_url")]
    calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
    return "\n".join(filter(None, [*message.all_text, *media, *calls]))
