"""The forms in which operators have a server's lines. Each takes the lines and gives a file."""

import gzip
import json

_AT = "2026-08-27T10:00:00.123456789Z"
_PART = 16384


def _plain(lines):
    return "".join(f"{line}\n" for line in lines)


def _each(wrap):
    return lambda lines: _plain(map(wrap, lines)).encode()


def _parts(line):
    parts = [line[at : at + _PART] for at in range(0, len(line), _PART)] or [""]
    return [(part, number == len(parts)) for number, part in enumerate(parts, 1)]


def _docker(line):
    return "\n".join(
        json.dumps({"log": part + "\n" * last, "stream": "stderr", "time": _AT})
        for part, last in _parts(line)
    )


def _cri(line):
    return "\n".join(f"{_AT} stderr {'F' if last else 'P'} {part}" for part, last in _parts(line))


FORMS = {
    "plain": _each(str),
    "no final newline": lambda lines: "\n".join(lines).encode(),
    "CRLF": _each(lambda line: f"{line}\r"),
    "CR": lambda lines: "\r".join(lines).encode(),
    "UTF-8 with a mark": lambda lines: _plain(lines).encode("utf-8-sig"),
    "UTF-16": lambda lines: _plain(lines).replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda lines: f"\ufeff{_plain(lines)}".encode("utf-16-be"),
    "gzip": lambda lines: gzip.compress(_plain(lines).encode()),
    "gzip in two members": lambda lines: b"".join(
        gzip.compress(_plain(part).encode()) for part in (lines[:1], lines[1:])
    ),
    "colour": _each(lambda line: f"\x1b[1;32m{line[:21]}\x1b[0m{line[21:]}"),
    "docker logs -t": _each(lambda line: f"{_AT} {line}"),
    "Docker's json-file": _each(_docker),
    "Compose": _each(lambda line: f"\x1b[36mprefill-1  | \x1b[0m{_AT} {line}"),
    "CRI": _each(_cri),
    "kubectl --prefix": _each(lambda line: f"[pod/glm-7d9f-x2/sglang] {_AT} {line}"),
    "stern": _each(lambda line: f"glm-7d9f-x2 sglang {line}"),
    "journalctl": _each(lambda line: f"Aug 27 10:00:00 gpu-1 python3[812]: {line}"),
    "journalctl -o json": _each(lambda line: json.dumps({"_HOSTNAME": "gpu-1", "MESSAGE": line})),
    "Fluent Bit": _each(
        lambda line: json.dumps({"log": line, "stream": "stderr", "kubernetes": {"pod_name": "p"}})
    ),
    "Cloud Logging": _each(lambda line: json.dumps({"jsonPayload": {"message": line}})),
    "JSON in JSON": _each(lambda line: json.dumps({"line": json.dumps({"msg": line})})),
}
