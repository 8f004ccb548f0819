"""Narrowing by model and time, and setting the canary's probes apart."""

import pytest

from kvwatch.canary import keys
from kvwatch.core import probe_tokens
from kvwatch.core.folder import Folder

LOG = """time,id,model,prompt_tokens
2026-09-01T10:00:00Z,a,glm,1500
2026-09-02T23:00:00Z,b,zai/GLM,1500
2026-09-03T10:00:00Z,c,kimi,1500
2026-09-04T10:00:00Z,d,kimi,
2026-09-05T10:00:00Z,e,qwen,5
"""


@pytest.mark.parametrize(
    ("options", "ids", "is_complete"),
    [
        ("", "abc", False),
        ("--model glm", "ab", True),
        ("--model k* --model qwen", "c", False),
        ("--model qwen", "", True),
        ("--since 2026-09-02 --until 2026-09-02", "b", True),
        ("--until 2026-09-01T12:00+02:00", "a", True),
        ("--since 2026-09-04", "", False),
    ],
)
def test_only_the_chosen_requests_count(audit, options, ids, is_complete):
    result = audit(LOG, *options.split())

    assert ("".join(result["ids"]), result["complete"]) == (ids, is_complete)
    assert result["requests"] + result["left_out"] + result["unknown_length"] == 5


def test_every_model_is_shown(run):
    assert "Models: glm (1), zai/GLM (1), kimi (1)." in run(LOG)[1]


@pytest.mark.parametrize("time", ["", "01/08/2026", "2026-09-01 23:00", "2026-09-02"])
def test_a_request_that_may_be_in_scope_is_kept(audit, time):
    content = f"time,id,model,prompt_tokens\n{time},a,,1500\n"

    assert audit(content, "--model", "glm", "--since", "2026-09-02T10:00Z")["ids"] == ["a"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--model gml", "glm, kimi, qwen"),
        ("--since 2027-01-01", "none of the logs' 5 requests"),
        ("--since yesterday", "--since takes a date"),
        ("--since 2026-09-03 --until 2026-09-01", "later than"),
    ],
)
def test_a_choice_that_matches_nothing_is_an_error_and_not_a_clean_result(run, options, cause):
    status, _, err = run(LOG, *options.split())

    assert status == 2
    assert cause in err


@pytest.mark.parametrize(("signer", "status"), [("canary", 0), ("client", 3)])
def test_a_probe_is_set_apart_and_only_its_signature_clears_it(audit, tmp_path, signer, status):
    for name in ("canary", "client"):
        (tmp_path / name).write_text(name * 8)
    key = keys.find(Folder(tmp_path), tmp_path / signer)
    probe = probe_tokens.sign(key, "glm", probe_tokens.digest([1]), now=1788337800)
    content = f"id,model,prompt_tokens\n{probe},glm,1500\n"

    result = audit(content, "--key-file", str(tmp_path / "canary"))

    assert (result["status"], result["count"], result["probes"]) == (status, 0, 1)
    assert result["probe_responses"][0]["request_id"] == probe
