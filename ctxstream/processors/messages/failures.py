"""Tell from a tool's output that its call failed. Few APIs have a flag for that, and fewer tools set it."""

import re

_SCANNED_CHARACTERS = 1500
_LONGEST_REASON = 160
_SHORT_ANSWER = 300

_EXIT_CODE = r"(?:return ?code|exit(?:ed with)?[ _]?(?:code|status))\W{0,4}?(?P<code>-?\d+)"
_STATUS_LINE = re.compile(rf"[<\[(\"]?(?:(?:the )?(?:command|process) [a-z ]{{0,16}})?{_EXIT_CODE}\S{{0,16}}", re.I)
_WRAPPER_LINE = re.compile(r"</?\w+>|[A-Z]+:")
_OPENS_WITH_ERROR = re.compile(
    r"[\W_]{0,3}(?:(?:tool[ _]use[ _])?error|fatal|failed|failure|exception|traceback)"
    r"(?:\s*[:>\]!(-]| (?:to|while|in)\b|\W*$)"
    r"|[\w.]+(?:Error|Exception)(?::|$)|\W{0,3}(?:错误|失败|异常)(?:[:：\]】]|$)|HTTP\S* [45]\d\d\b",
    re.I,
)
_SAYS_IT_FAILED = re.compile(
    r"(?<!\b0 )(?<!\bno )(?<!\bnot )\b(?:failed|denied|declined|refused|rejected|forbidden|unauthori[sz]ed|timed out"
    r"|not found|no such|could not|couldn't|cannot|unable to|invalid|insufficient|an error)\b(?![:=] ?0)"
    r"|失败|出错|无法|拒绝|超时|未找到|不存在|不足",
    re.I,
)
_ERROR_FIELD = re.compile(
    r'"(?:errors?|error_?(?:message|msg|code))": ?(?!null|false|0|""|\[\]|\{\}| )'
    r'|"(?:ok|success)": ?false|"is_?error": ?true|"status(?:_?code)?": ?(?:[45]\d\d|"(?:error|fail|declined|denied))',
    re.I,
)
_NAMES_THE_ERROR = re.compile(r"Error\b|Exception\b|\b(?:error|fatal):|^FAIL|^ERROR|错误|失败")


def output_lines(text: str) -> list[str]:
    """Return the lines that are not blank, less the tags and exit code that a harness puts around them."""
    lines = list(filter(str.strip, text.splitlines()))
    start, end = 0, len(lines)
    while start < min(end, 3) and _is_wrapper(lines[start]):
        start += 1
    while end > max(start, len(lines) - 3) and _is_wrapper(lines[end - 1]):
        end -= 1
    return lines[start:end]


def failure_in(text: str, flagged: bool = False) -> str | None:
    """Return the line that says what went wrong, or None if nothing shows that the call failed."""
    if len(text) > 2 * _SCANNED_CHARACTERS:
        text = f"{text[:_SCANNED_CHARACTERS]}\n{text[-_SCANNED_CHARACTERS:]}"
    lines, code = output_lines(text), _exit_code(text)
    first = lines[0].strip() if lines else ""
    if first.startswith(("{", '["', "[{")):
        start = " ".join(text[: 4 * _SHORT_ANSWER].split())
        field = _ERROR_FIELD.search(start[:_SHORT_ANSWER])
        is_own = field and start.count("{", 0, field.start()) == 1 and "[" not in start[: field.start()]
        return start[:_LONGEST_REASON] if flagged or code or is_own else None
    is_short_answer = len(lines) <= 2 and len(text) <= _SHORT_ANSWER and code is None
    if _OPENS_WITH_ERROR.match(first) and not first.startswith("Traceback"):
        return first[:_LONGEST_REASON]
    has_traceback = "Traceback (most recent call last):" in text
    if not (flagged or code or has_traceback or (is_short_answer and _SAYS_IT_FAILED.search(first))):
        return None
    named = next(filter(_NAMES_THE_ERROR.search, reversed(lines)), lines[-1] if code and lines else first)
    return named.strip()[:_LONGEST_REASON] or text.strip()[:_LONGEST_REASON].partition("\n")[0]


def _is_wrapper(line: str) -> bool:
    return len(line) < 60 and bool(_WRAPPER_LINE.fullmatch(line) or _STATUS_LINE.fullmatch(line))


def _exit_code(text: str) -> int | None:
    for line in (*text[:200].splitlines()[:3], *text[-200:].splitlines()[-3:]):
        if len(line) < 60 and (status := _STATUS_LINE.fullmatch(line.strip(" ,"))):
            return int(status["code"])
    return None
