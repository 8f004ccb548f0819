"""The files that operators get when they collect the lines of several engines.

Each form takes `(pod, line)` pairs. Beside the pod it has fields that name no engine: some never
change, and some change with every line.
"""

import csv
import hashlib
import io
import json
import re
from datetime import datetime, timezone

import yaml

_PART = 16384


def _at(line):
    found = re.search(r"(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d)", line)
    return "{}T{}.250Z".format(*found.groups()) if found else "2026-08-27T09:00:00.250Z"


def _ms(line):
    at = datetime.fromisoformat(_at(line)[:-1]).replace(tzinfo=timezone.utc)
    return int(at.timestamp() * 1000)


def _hash(*of):
    return hashlib.sha256(repr(of).encode()).hexdigest()[:16]


def _number(*of):
    return int(_hash(*of), 16) % 50_000 + 100


def _from_scheduler(line):
    return bool(re.match(r"\[[\d :-]+ [A-Z]", line))


def _text(write):
    return lambda pairs: "".join(f"{write(p, line, n)}\n" for n, (p, line) in enumerate(pairs, 1))


def _json_lines(write):
    return _text(lambda *where: json.dumps(write(*where)))


def _items(write, pairs):
    return [write(pod, line, n) for n, (pod, line) in enumerate(pairs, 1)]


def _by_pod(pairs):
    pods = {}
    for pod, line in pairs:
        pods.setdefault(pod, []).append(line)
    return pods


def _table(header, write, title="", **dialect):
    def table(pairs):
        out = io.StringIO()
        csv.writer(out, **dialect).writerows([*filter(None, [header]), *_items(write, pairs)])
        return title + out.getvalue()

    return table


def _in_parts(form):
    """As a collector has them that does not join what the runtime has cut."""
    return lambda pairs: form(
        [(pod, line[at : at + _PART]) for pod, line in pairs for at in range(0, len(line), _PART)]
    )


def _cri(pod, line, n):
    parts = [line[at : at + _PART] for at in range(0, len(line), _PART)]
    return "\n".join(
        f"/var/log/pods/ml_{pod}/sglang/0.log:{_at(line)} stderr {'PF'[k == len(parts)]} {part}"
        for k, part in enumerate(parts, 1)
    )


def _syslog(pod, line, n):
    program = "sglang::schedul" if _from_scheduler(line) else "python3"
    return f"Aug 27 {_at(line)[11:19]} {pod} {program}[{_number(pod, program)}]: {line}"


def _ray(pod, line, n):
    actor = "SchedulerActor" if _from_scheduler(line) else "Engine"
    address = f"10.0.{_number(pod) // 250}.{_number(pod) % 250}"
    return f"\x1b[36m({actor} pid={_number(pod, actor)}, ip={address})\x1b[0m {line}"


def _search_hit(pod, line, n):
    source = {"@timestamp": _at(line), "message": line, "event": {"original": line}}
    source |= {"log": {"offset": n * 977}, "orchestrator": {"resource": {"name": pod}}}
    return {"_index": "logs", "_id": _hash(n), "_source": source, "sort": [_ms(line), n]}


def _insights_row(pod, line, n):
    fields = {"@timestamp": _at(line), "@message": line, "@logStream": pod, "@ptr": _hash(n)}
    return [{"field": name, "value": value} for name, value in fields.items()]


def _event(pod, line, n):
    return {
        "logStreamName": pod,
        "timestamp": _ms(line),
        "message": line,
        "eventId": str(7**40 + n),
    }


def _loki(pairs):
    result = [
        {"values": [[f"{_ms(line)}000000", line] for line in lines], "stream": {"instance": pod}}
        for pod, lines in _by_pod(pairs).items()
    ]
    return json.dumps({"status": "success", "data": {"resultType": "streams", "result": result}})


def _otlp(pairs):
    resources = [
        {
            "resource": {"attributes": [{"key": "k8s.pod.name", "value": {"stringValue": pod}}]},
            "scopeLogs": [{"logRecords": [{"body": {"stringValue": line}} for line in lines]}],
        }
        for pod, lines in _by_pod(pairs).items()
    ]
    return json.dumps({"resourceLogs": resources})


def _journal(pod, line, n):
    message = list(f"\x1b[0m{line}".encode()) if n % 3 == 0 and len(line) < 999 else line
    return {"__CURSOR": f"s=ab;i={n:x}", "_SYSTEMD_UNIT": f"{pod}.service", "MESSAGE": message}


def _docker(pod, line, n):
    return {"log": f"{line}\n", "stream": "stderr", "attrs": {"tag": pod}, "time": _at(line)}


def _splunk(pod, line, n):
    return [_at(line), f"{line}\n", int(_at(line)[14:16]), f"idx{_number(n) % 3}", pod]


def _kusto(pairs):
    rows = _items(lambda pod, line, n: [_at(line), pod, "stderr", line], pairs)
    columns = [{"name": name, "type": "string"} for name in ("Time", "Pod", "Source", "Log")]
    return json.dumps({"tables": [{"name": "Result", "columns": columns, "rows": rows}]}, indent=1)


# These show each line's engine.
LABELLED = {
    "kubectl --prefix": _text(lambda pod, line, n: f"[pod/{pod}/sglang] {_at(line)} {line}"),
    "stern": _text(lambda pod, line, n: f"ml \x1b[32m{pod}\x1b[0m \x1b[2msglang\x1b[0m {line}"),
    "stern -o json": _json_lines(
        lambda pod, line, n: {"message": line, "nodeName": "gpu-1", "podName": pod}
    ),
    "Compose": _text(lambda pod, line, n: f"{pod:<14}| {line}"),
    "Swarm": _text(lambda pod, line, n: f"ml_{pod}.1.{_hash(pod)[:12]}@gpu-1    | {line}"),
    "grep -n": _text(lambda pod, line, n: f"logs/{pod}.log:{n}:{line}"),
    "grep of CRI files": _text(_cri),
    "grep of Docker's files": _text(
        lambda pod, line, n: f"{pod}/json.log:{json.dumps(_docker('', line, n))}"
    ),
    "tail of several files": lambda pairs: "".join(
        "\n".join([f"==> {pod}.out <==", *lines, "", ""]) for pod, lines in _by_pod(pairs).items()
    ),
    "syslog": _text(_syslog),
    "syslog in parts": _in_parts(_text(lambda p, line, n: f"{_at(line)} gpu-1 {p}[7]: {line}")),
    "journalctl -o json": _json_lines(_journal),
    "journalctl -o json-pretty": _text(lambda *at: json.dumps(_journal(*at), indent="\t")),
    "logcli": _text(lambda pod, line, n: f'{_at(line)} {{app="glm", replica="{pod}"}} {line}'),
    "logfmt": _text(lambda pod, line, n: f"ts={_at(line)} msg={json.dumps(line)} n={n} who={pod}"),
    "a label after the line": _text(lambda pod, line, n: f"{line}\t{pod}"),
    "Loki's API": _loki,
    "OTLP": _otlp,
    "aws logs tail": _text(lambda pod, line, n: f"{_at(line)} ecs/sglang/{_hash(pod)} {line}"),
    "CloudWatch events": lambda pairs: json.dumps({"events": _items(_event, pairs)}, indent=4),
    "CloudWatch events in parts": _in_parts(lambda p: json.dumps({"events": _items(_event, p)})),
    "CloudWatch query": lambda pairs: json.dumps({"results": _items(_insights_row, pairs)}),
    "Elasticsearch": lambda pairs: json.dumps({"hits": {"hits": _items(_search_hit, pairs)}}),
    "Datadog": _json_lines(
        lambda pod, line, n: {"id": _hash(n), "content": {"tags": ["env:a", pod], "text": line}}
    ),
    "gcloud logging read": lambda pairs: yaml.safe_dump_all(
        [{"resource": {"pod_name": pod}, "textPayload": line} for pod, line in pairs],
        explicit_start=True,
    ),
    "Kusto": _kusto,
    "lists by pod": lambda pairs: json.dumps(_by_pod(pairs), indent=2),
    "Ray": _text(_ray),
    "CSV": _table(["Time", "Line", "Source"], lambda pod, line, n: [_at(line), line, pod]),
    "CSV with a title": _table(
        ["Zeit", "Quelle", "Text"],
        lambda pod, line, n: [f"27.08.2026 {_at(line)[11:19]}", pod, line],
        title="Export;Logs\r\n\r\n",
        delimiter=";",
    ),
    "CSV with no header": _table(None, lambda pod, line, n: [n, line, pod], quoting=csv.QUOTE_ALL),
    "CSV with spaces": lambda pairs: (
        "time, pod, message\n"
        + _text(lambda p, line, n: f"{_at(line)}, {p}, " + '"{}"'.format(line.replace('"', '""')))(
            pairs
        )
    ),
    "copied from a web page": _text(lambda pod, line, n: f"{pod} {line}".replace(" ", "\xa0")),
    "CSV of JSON": _table(["id", "raw"], lambda *at: [at[2], json.dumps(_docker(*at))]),
    "Splunk's CSV": _table(["_time", "_raw", "date_minute", "splunk_server", "host"], _splunk),
    "a Markdown table": _text(lambda pod, line, n: f"| {_at(line)} | {line} | {pod} |"),
}
# These tell engines apart by a bare number, which does not show that a restart is the same engine.
NUMBERED = {"srun --label": _text(lambda pod, line, n: f"{_number(pod):>5}: {line}")}
UNLABELLED = {
    "plain": _text(lambda pod, line, n: line),
    "docker logs -t": _text(lambda pod, line, n: f"{_at(line)} {line}"),
    "fields that name no pod": _json_lines(
        lambda pod, line, n: {"cluster": "us-east-1", "container": "sglang", "seq": n, "log": line}
    ),
}
FORMS = LABELLED | NUMBERED | UNLABELLED
