"""deploy/ before a real kube-apiserver and real Compose. No container is run."""

import contextlib
import json
import ssl
from pathlib import Path

import httpx
import pytest

from kvwatch.lab.process import HOST, Process, free_port, inherited_env, run, wait_until
from tests.services.certificates import Certificates
from tests.services.programs import debian
from tests.services.test_deploy import DEPLOY, documents

_TOKEN = "the-tests-own-token"
_NAMESPACE = "namespaces/inference"


@pytest.fixture
def kubernetes(tmp_path, conda_forge):
    tls, port = Certificates(tmp_path), free_port()
    store, peer = (f"http://{HOST}:{free_port()}" for _ in range(2))
    (tmp_path / "tokens.csv").write_text(f"{_TOKEN},tests,1,system:masters\n")
    options = {
        "etcd-servers": store,
        "bind-address": HOST,
        "advertise-address": HOST,
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": tls.cert_file,
        "tls-private-key-file": tls.key_file,
        "token-auth-file": tmp_path / "tokens.csv",
        "service-account-issuer": f"https://{HOST}:{port}",
        "service-account-key-file": tls.cert_file,
        "service-account-signing-key-file": tls.key_file,
        "service-cluster-ip-range": "10.0.0.0/24",
        # No controller runs to make the default account.
        "disable-admission-plugins": "ServiceAccount",
    }
    command = [
        conda_forge("kube-apiserver", "kubernetes-server=1.34"),
        *(f"--{name}={value}" for name, value in options.items()),
    ]
    with contextlib.ExitStack() as stack:
        etcd = debian("etcd", "etcd-server").start(
            *(f"--{name}={store}" for name in ("listen-client-urls", "advertise-client-urls")),
            *(f"--{name}={peer}" for name in ("listen-peer-urls", "initial-advertise-peer-urls")),
            *(f"--initial-cluster=default={peer}", f"--data-dir={tmp_path / 'etcd'}"),
            log=tmp_path / "etcd.log",
        )
        stack.callback(etcd.kill)
        server = Process("kube-apiserver", command, inherited_env(), tmp_path / "server.log")
        stack.callback(server.kill)
        http = stack.enter_context(
            httpx.Client(
                base_url=f"https://{HOST}:{port}",
                headers={"Authorization": f"Bearer {_TOKEN}"},
                params={"fieldValidation": "Strict"},
                verify=ssl.create_default_context(cafile=tls.ca_file),
                trust_env=False,
                timeout=60,
            )
        )

        def is_ready():
            server.check()
            with contextlib.suppress(httpx.TransportError):
                return http.get("/readyz").is_success
            return False

        wait_until(is_ready, "kube-apiserver to start", 180)
        yield http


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


def test_compose_accepts_its_file_and_finds_all_that_it_mounts(conda_forge):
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
