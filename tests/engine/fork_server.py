"""Imports SGLang once and forks each engine, as importing is most of a start.

    fork_server.py serve SOCKET
    fork_server.py run SOCKET FLAG...

`run` stands in for `python -m sglang.launch_server`: the engine gets its packages, variables and
output, and its SIGTERM. It exits with the engine, and its death ends the engine's process group.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
import time

_PRELOADED = (
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.models.registry",
    "sglang.srt.disaggregation.mooncake.conn",
)


def serve(address):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        caller, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            _supervise(caller)
            return _become_an_engine()
        caller.close()


def _supervise(caller):
    """Returns only in the engine's process."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, (output,), _, _ = socket.recv_fds(caller, 1 << 20, 1)
    sys.executable, sys.path[:], sys.argv[1:], variables = json.loads(message)
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(output, stream)
    if (engine := os.fork()) == 0:
        return caller.close()

    def report():
        status = os.waitstatus_to_exitcode(os.waitpid(engine, 0)[1])
        caller.send(bytes([status % 256]))

    threading.Thread(target=report).start()
    try:
        while caller.recv(1):
            os.kill(engine, signal.SIGTERM)
    finally:
        os.killpg(0, signal.SIGKILL)


def _become_an_engine():
    importlib.invalidate_caches()
    if customized := sys.modules.get("sitecustomize"):
        importlib.reload(customized)
    del sys.modules["sglang.launch_server"]
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)


def run(address, *flags):
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for _ in range(1200):
        if server.connect_ex(address) == 0:
            break
        time.sleep(0.05)
    message = json.dumps([sys.executable, sys.path, flags, dict(os.environ)])
    socket.send_fds(server, [message.encode()], [1])
    signal.signal(signal.SIGTERM, lambda *_: server.send(b"T"))
    sys.exit((server.recv(1) or b"\1")[0])


if __name__ == "__main__":
    del sys.path[0]  # this folder's modules must not hide SGLang's
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
