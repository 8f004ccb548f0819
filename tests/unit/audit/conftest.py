import json

import pytest


@pytest.fixture
def run(kvwatch, tmp_path):
    """Audits a file of this content against a limit of 1000."""

    def run(content, *options):
        path = tmp_path / "requests"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return kvwatch("audit", str(path), "--limit", "1000", *options)

    return run


@pytest.fixture
def audit(run):
    def audit(content, *options):
        status, out, err = run(content, "--json", *options)
        assert out, err
        result = json.loads(out)
        assert status == bool(result["count"]) == bool(result["responses"])
        return result | {"ids": [response["request_id"] for response in result["responses"]]}

    return audit
