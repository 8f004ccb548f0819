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
        assert status == (1 if result["responses"] else 0 if result["complete"] else 3)
        assert result["count"] == len(result["responses"])
        result["status"] = status
        return result | {"ids": [response["request_id"] for response in result["responses"]]}

    return audit
