"""Relays TCP from new loopback ports to given ones, and can be cut."""

import contextlib
import socket
import threading

from kvwatch.lab.process import HOST, free_port


class Cable:
    """A cut is silent, as a partition is: nothing is refused, and what was sent is lost."""

    def __init__(self, targets):
        self.is_cut = False
        self.ports = [free_port() for _ in targets]
        self._sockets = [socket.create_server((HOST, port)) for port in self.ports]
        for listener, target in zip(list(self._sockets), targets, strict=True):
            _spawn(self._accept, listener, target)

    def close(self):
        for open_socket in list(self._sockets):
            _end(open_socket)

    def _accept(self, listener, target):
        with contextlib.suppress(OSError):
            while near := listener.accept()[0]:
                try:
                    far = socket.create_connection((HOST, target))
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _spawn(self._carry, source, sink)

    def _carry(self, source, sink):
        is_dead = False
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                is_dead |= self.is_cut
                if not is_dead:
                    sink.sendall(data)
        _end(source)
        _end(sink)


def _spawn(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _end(open_socket):
    with contextlib.suppress(OSError):
        open_socket.shutdown(socket.SHUT_RDWR)
    open_socket.close()
