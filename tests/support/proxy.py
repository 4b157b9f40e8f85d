"""A TCP proxy on loopback that can freeze or cut its connections."""

import contextlib
import select
import socket
import struct
import threading
from urllib.parse import urlsplit


class Proxy:
    def __init__(self, url):
        parts = urlsplit(url)
        self._target = parts.hostname, parts.port or 5672
        self._listener = socket.create_server(("127.0.0.1", 0))
        login = parts.netloc.rpartition("@")[0]
        self.url = parts._replace(
            netloc=f"{login}@127.0.0.1:{self._listener.getsockname()[1]}"
        ).geturl()
        self.connections = 0
        self.resets = False
        self.is_down = False
        """While set, it closes each new connection."""
        self.rewrite = lambda data: data
        """Gets what passes in either direction, and returns what is to arrive."""
        self._peers = {}
        self._frozen = set()
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_closed = True
        self._thread.join()
        self.cut()
        self._listener.close()

    def freeze(self):
        """The open connections stay open and pass nothing more. New ones work."""
        with self._lock:
            self._frozen |= self._peers.keys()

    def cut(self, only_frozen=False):
        with self._lock:
            for end in list(self._frozen if only_frozen else self._peers):
                self._drop(end)

    def _serve(self):
        while not self._is_closed:
            with self._lock:
                ends = [self._listener, *self._peers.keys() - self._frozen]
            with contextlib.suppress(OSError, ValueError):  # `cut` closed one meanwhile.
                for end in select.select(ends, [], [], 0.05)[0]:
                    with self._lock:
                        self._accept() if end is self._listener else self._pass_on(end)

    def _accept(self):
        if self.is_down:
            self._listener.accept()[0].close()
            return
        near = self._listener.accept()[0]
        try:
            far = socket.create_connection(self._target)
        except OSError:
            near.close()
            return
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers |= {near: far, far: near}
        self.connections += 1

    def _pass_on(self, end):
        if end in self._peers and end not in self._frozen:
            with contextlib.suppress(OSError):
                if data := end.recv(1 << 16):
                    self._peers[end].sendall(self.rewrite(data))
                    return
            self._drop(end)

    def _drop(self, end):
        if peer := self._peers.pop(end, None):
            del self._peers[peer]
            self._frozen -= {end, peer}
            for each in (end, peer):
                if self.resets:
                    each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                each.close()


@contextlib.contextmanager
def refusing_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"amqp://user:hunter2@127.0.0.1:{bound.getsockname()[1]}/"
