"""An agent process with more callers than it has descriptors."""

import resource

import psutil
import pytest

from tests.services.certificates import Certificates
from tests.services.crowds import HALF_A_HANDSHAKE, OPENINGS, Crowd
from tests.services.nodes import Node, eventually, start_all

DESCRIPTORS = 160


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_stalled_callers_keep_out_no_latch_and_no_new_caller(stack, tmp_path, scheme):
    certificates = Certificates(tmp_path / "tls")
    files = {"cert_file": certificates.cert_file, "key_file": certificates.key_file}
    node = Node(tmp_path, "crowded", **({"tls": files} if scheme == "https" else {}))
    node.url = node.url.replace("http", scheme)
    start_all(stack, node)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    tls = certificates.for_client() if scheme == "https" else None
    kinds = {name: (opening, tls) for name, opening in OPENINGS.items()}
    if tls:
        kinds |= {"no handshake": (b"", None), "half a handshake": (HALF_A_HANDSHAKE, None)}

    for name, kind in kinds.items():
        with Crowd(node.url) as crowd:
            crowd.join(DESCRIPTORS + 20, *kind)

            node.find(name)

            eventually(lambda name=name: node.refuses(name), f"a latch behind {name}")
            assert node.get(f"/readyz/{name}").status_code == 503
            assert node.disable(f"by hand, behind {name}").status_code == 200
            assert psutil.Process(node.process.pid).num_fds() < DESCRIPTORS - 20
    assert "Traceback" not in node.process.output()


def test_a_caller_in_the_middle_of_a_long_queue_of_stalled_ones_is_answered(stack, tmp_path):
    node = Node(tmp_path, "flooded")
    start_all(stack, node)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    agent, crowd = psutil.Process(node.process.pid), stack.enter_context(Crowd(node.url))

    agent.suspend()
    crowd.join(300, OPENINGS["half a header"])
    crowd.join(1, b"GET /readyz/model HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
    crowd.join(400)
    agent.resume()

    assert crowd.members[300].recv(100).startswith(b"HTTP/1.1 200")
