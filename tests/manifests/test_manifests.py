"""deploy/ before a real kube-apiserver and real Compose. No container is run."""

import json
from pathlib import Path

import pytest

from kvwatch.lab.process import HOST, inherited_env, run
from tests.kubernetes.server import ApiServer
from tests.services.programs import conda_forge
from tests.services.test_deploy import DEPLOY, documents

_NAMESPACE = "namespaces/inference"


@pytest.fixture
def kubernetes(tmp_path):
    """It has already taken rbac.yaml, in a namespace of its own."""
    with ApiServer(tmp_path) as server:
        yield server.admin


def create(kubernetes, document):
    group = "api/v1" if document["apiVersion"] == "v1" else f"apis/{document['apiVersion']}"
    answer = kubernetes.post(f"/{group}/{_NAMESPACE}/{document['kind'].lower()}s", json=document)
    return answer.status_code, answer.headers.get("warning") or answer.json().get("message")


def test_the_api_server_accepts_the_workload_and_the_pod_that_it_would_make(kubernetes):
    labels = {f"pod-security.kubernetes.io/{level}": "baseline" for level in ("enforce", "warn")}
    namespace = {"metadata": {"name": "inference", "labels": labels}}
    kubernetes.post("/api/v1/namespaces", json=namespace).raise_for_status()
    *_, workload = shipped = documents("kubernetes/workload.yaml")

    assert [create(kubernetes, document) for document in shipped] == [(201, None)] * 4

    # A StatefulSet's own validation passes over its pod's volumes.
    spec = workload["spec"]["template"]["spec"]
    for claim in workload["spec"]["volumeClaimTemplates"]:
        name = claim["metadata"]["name"]
        assert (
            create(kubernetes, {"apiVersion": "v1", "kind": "PersistentVolumeClaim"} | claim)[0]
            == 201
        )
        spec["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "sglang-0"}, "spec": spec}
    assert create(kubernetes, pod) == (201, None)
    spec["initContainers"][0]["restartPolicies"] = "Always"
    assert "unknown field" in create(kubernetes, pod)[1]


def test_compose_accepts_its_file_and_finds_all_that_it_mounts():
    compose = conda_forge("docker-compose", "docker-compose=5")
    file = DEPLOY / "compose/compose.yaml"

    read = run(compose, "--file", file, "config", "--format", "json", env=inherited_env())

    services = json.loads(read)["services"]
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    missing = [
        m["source"] for m in mounts if m["type"] == "bind" and not Path(m["source"]).exists()
    ]
    assert set(services) == {"kvwatch", "prometheus", "alertmanager", "grafana"}
    assert set(missing) <= {"/var/lib/kvwatch"}
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {HOST}
