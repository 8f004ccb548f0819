"""A real etcd cluster on loopback, which wants TLS, a client's certificate and a password."""

import base64
import contextlib
import shutil

import httpx

from kvwatch.lab.process import HOST, free_port, wait_until
from tests.services.certificates import Certificates
from tests.services.programs import debian

USER, PASSWORD = "kvwatch", "the fleet's password"
_ROOT = {"name": "root", "password": "root's password"}


class Cluster:
    """A context manager. Its members are numbered from 0."""

    name = "etcd"
    # What it says to `wrong_login`.
    refusal = "authentication failed"

    def __init__(self, folder, size=3, quota_bytes=2 << 30):
        self.ports = [free_port() for _ in range(size)]
        self._peers = [f"http://{HOST}:{free_port()}" for _ in range(size)]
        self._folder, self._quota_bytes = folder, quota_bytes
        self._certificates = Certificates(folder)
        self._http = httpx.Client(verify=self._certificates.for_client(), trust_env=False)
        self._running = {}
        (folder / "password").write_text(PASSWORD)

    def __enter__(self):
        try:
            self.begin_anew()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill(*self._running)
        self._http.close()

    def settings(self, ports=None, **more):
        """An agent's `fleet` section."""
        return {
            "endpoints": [f"https://{HOST}:{port}" for port in ports or self.ports],
            "ca_file": self._certificates.ca_file,
            "cert_file": self._certificates.cert_file,
            "key_file": self._certificates.key_file,
            "user": USER,
            "password": {"file": str(self._folder / "password")},
        } | more

    def wrong_login(self, secret_file):
        return self.settings(password={"file": str(secret_file)})

    def begin_anew(self):
        """With no key, as after the loss of every member's disk."""
        members = range(len(self.ports))
        self.kill(*self._running)
        for member in members:
            shutil.rmtree(self._folder / f"member{member}", ignore_errors=True)
        self.start(*members)
        # The agents' user may touch their prefix and nothing else.
        span = {"key": _text("/kvwatch/"), "range_end": _text("/kvwatch0"), "permType": "READWRITE"}
        for user in (_ROOT, {"name": USER, "password": PASSWORD}):
            self._post("auth/user/add", user)
            self._post("auth/role/add", {"name": user["name"]})
            self._post("auth/user/grant", {"user": user["name"], "role": user["name"]})
        self._post("auth/role/grant", {"name": USER, "perm": span})
        self._post("auth/enable", {})

    def start(self, *members):
        for member in members:
            url, peer, tls = self._url(member), self._peers[member], self._certificates
            options = {
                "name": member,
                "data-dir": self._folder / f"member{member}",
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                "initial-cluster": ",".join(f"{n}={url}" for n, url in enumerate(self._peers)),
                "cert-file": tls.cert_file,
                "key-file": tls.key_file,
                "trusted-ca-file": tls.ca_file,
                "client-cert-auth": "true",
                "quota-backend-bytes": self._quota_bytes,
            }
            self._running[member] = debian("etcd", "etcd-server").start(
                *(f"--{name}={value}" for name, value in options.items()),
                log=self._folder / f"member{member}.log",
            )
        wait_until(lambda: self.leader() is not None, "etcd to elect a leader", 60)

    def kill(self, *members):
        for member in members:
            self._running.pop(member).kill()

    def leader(self):
        """None until every running member follows the same one."""
        numbers, followed = {}, set()
        with contextlib.suppress(httpx.HTTPError):
            for member, process in self._running.items():
                process.check()
                status = self._post("maintenance/status", {}, member)
                numbers[status["header"]["member_id"]] = member
                followed.add(status.get("leader"))
            return numbers.get(followed.pop()) if len(followed) == 1 else None
        return None

    def put(self, key, value):
        """Returns the revision."""
        answer = self._as_root("kv/put", {"key": _text(key), "value": _text(value)})
        return int(answer["header"]["revision"])

    def empty(self):
        self._as_root(
            "kv/deleterange", {"key": _text("/kvwatch/"), "range_end": _text("/kvwatch0")}
        )

    def compact(self, revision):
        self._as_root("kv/compaction", {"revision": revision})

    def make_room(self):
        """What the manual asks for when the quota is used up."""
        gone = self._as_root("kv/deleterange", {"key": _text("/another")})
        self._as_root("kv/compaction", {"revision": gone["header"]["revision"], "physical": True})
        self._as_root("maintenance/defragment", {})
        for alarm in self._as_root("maintenance/alarm", {"action": "GET"}).get("alarms", ()):
            self._as_root("maintenance/alarm", alarm | {"action": "DEACTIVATE"})

    def _as_root(self, path, body):
        return self._post(path, body, Authorization=self._post("auth/authenticate", _ROOT)["token"])

    def _post(self, path, body, member=None, **headers):
        url = self._url(min(self._running) if member is None else member)
        response = self._http.post(f"{url}/v3/{path}", json=body, headers=headers, timeout=30)
        return response.raise_for_status().json()

    def _url(self, member):
        return f"https://{HOST}:{self.ports[member]}"


def _text(text):
    return base64.b64encode(text.encode()).decode()
