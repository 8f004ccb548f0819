"""The lines that SGLang's `--log-requests` writes in its text format."""

import re

FINISHED = "Finish: obj="
RECEIVED = "Receive: obj="
RECEIVED_AS_SENT = "Receive OpenAI: obj="
# Its own prefix, which shows that the log is a server's.
STAMP = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:[.,]\d+)?(?: [A-Z_]+\d+)*\] ")
SERVED_MODEL = re.compile(r"served_model_name(?:=|': )'([^']{1,200})'")
HEALTH_CHECK = "HEALTH_CHECK"
_REQUEST_ID = re.compile(r"\brid(?:=|': )(?:'([^'\\]*)')?")
_COUNT = "'prompt_tokens': "
_ANSWER = re.compile(
    r"'meta_info': \{'id': '([^']*)', 'finish_reason': \{[^}]*\},"
    r" 'prompt_tokens': (\d{1,15})[,}]"
)


def received_id(line: str) -> str | None:
    """None for a batch."""
    match = _REQUEST_ID.search(line)
    return match[1] if match else None


def plain_answer(line: str) -> re.Match[str] | None:
    """The id and count in a whole `FINISHED` line, without parsing the prompt.

    A prompt can add a count but cannot take the true one away, so a line's only count is true.
    """
    start = line.rfind(FINISHED)
    match = _ANSWER.match(line, line.rfind("'meta_info': {")) if start >= 0 else None
    is_one_line = match and "obj=" not in (prefix := line[:start]) and "{" not in prefix
    if not (is_one_line and line.endswith(("}}\n", "}}\r\n", "}}"))):
        return None
    # Searching backwards is several times faster than counting.
    return match if line.rfind(_COUNT, 0, line.rfind(_COUNT)) < 0 else None
