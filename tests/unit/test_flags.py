"""What protection an engine would get, from its flags alone."""

import json

import pytest

from kvwatch.core.messages import InputError
from kvwatch.core.reports import Check
from kvwatch.support import flags
from tools import recipes

_FOUR = (Check.LENGTH, Check.CHECKSUM, Check.OWNERSHIP, Check.SEALS)


def lacking(*commands, version="1.0.1"):
    launches = [flags.parse(command, version) for command in commands]
    found = flags.checks(launches[-1], launches)
    return {check.value: state for check, state in found.items() if state != "active"}


@pytest.mark.parametrize("title", recipes.RECIPES)
def test_each_published_recipe_keeps_length_checksum_ledger_and_seals(title):
    coverage = recipes.coverage(title)

    assert [coverage[check] for check in _FOUR] == ["active"] * 4


def test_on_an_older_release_four_of_the_nine_do_not():
    found = [recipes.coverage(title, "0.5.23") for title in recipes.RECIPES]

    assert sum(all(c[check] == "active" for check in _FOUR) for c in found) == len(found) - 4


@pytest.mark.parametrize(
    "command",
    [
        "--model-path m --enable-hierarchical-cache --hicache-storage-backend nixl",
        "python3 -m sglang.launch_server --model=m --enable-hicache --hicache-storage-backend=nixl",
        "sglang serve m --api-key a#b --enable-hicache --hicache-storage-backend nixl",
        "#!/bin/sh\n# it's --enable-lmcache\nsglang serve --model 'm #1' \\\n --enable-hicache \\\n"
        " --hicache-storage-backend nixl  # --pp 2",
        "sglang serve \\\r\n  --model 'my model' --port 1 \\\n  --enable-hierarchical-cache"
        """ --hicache-storage-backend nixl --hicache-storage-backend-extra-config '{"a": 1}'""",
    ],
)
def test_a_command_is_read_however_it_is_written(command):
    assert lacking(command) == {"storage_seals": "unsupported_storage"}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("--disaggregation-transfer-backend mooncake_tcp", ""),
        ("--enable-nsa-prefill-context-parallel", "--enable-prefill-cp"),
    ],
)
def test_a_flag_is_read_as_sglang_rewrites_it(written, meant):
    found, wanted = (
        lacking(f"--model m --disaggregation-mode prefill {flag}", version="0.5.19")
        for flag in (written, meant)
    )

    assert found == wanted


def test_decode_is_checked_only_as_far_as_prefill_allows():
    prefill = "--model m --disaggregation-mode prefill --enable-kv-cache-sharding"

    found = lacking(prefill, "--model m --disaggregation-mode decode")

    assert found == {"checksum": "unsupported_parallelism"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "lack --model-path"),
        ("--model m --tp two", "invalid int value"),
        ("--model 'm", "no closing quotation"),
        ("--model m --config engine.yaml", "--config hides options"),
        ("--model m --disaggregation-mode both", "must be prefill or decode"),
        pytest.param("-" * 100_001, "100,000 characters", id="long"),
    ],
)
def test_flags_that_cannot_be_read_are_refused_with_the_cause(command, cause):
    with pytest.raises(InputError, match=cause):
        flags.parse(command, "1.0.1")


def test_check_says_what_would_run_and_never_that_it_is_safe(kvwatch):
    command = "--model gpt-oss-20b --pp 2 --api-key hunter2"
    arguments = ["check", "--flags", command, "--assume-version", "0.5.23"]

    (status, table, _), (_, document, _) = kvwatch(*arguments), kvwatch(*arguments, "--json")

    assert status == 3
    assert "ownership: unsupported_parallelism" in table and "hunter2" not in table + document
    (engine,) = json.loads(document)["engines"]
    assert (engine["assumed_pool"], engine["coverage"]["latch"]) == ("SWAKVPool", "active")
