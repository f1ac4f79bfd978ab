"""A TCP proxy on loopback that can drop a connection between a request and its reply."""

import contextlib
import socket
import threading


class DroppingProxy:
    def __init__(self, port):
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._lock = threading.Lock()
        self._marker = None
        self.port = self._listener.getsockname()[1]
        self.drops = 0
        self.silent = False  # connections stay open, and nothing gets through
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_reply_to(self, marker):
        """The next request that holds these bytes reaches the server, and its reply is lost."""
        self._marker = marker

    def close(self):
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target))
                doomed = threading.Event()
                for pump in self._requests, self._replies:
                    threading.Thread(
                        target=pump, args=(client, server, doomed), daemon=True
                    ).start()

    def _requests(self, client, server, doomed):
        with contextlib.suppress(OSError), server:
            while data := client.recv(65536):
                with self._lock:
                    if self._marker and self._marker in data:
                        self._marker = None
                        doomed.set()
                server.sendall(b"" if self.silent else data)

    def _replies(self, client, server, doomed):
        with contextlib.suppress(OSError), client:
            while (data := server.recv(65536)) and not doomed.is_set():
                client.sendall(b"" if self.silent else data)
            self.drops += doomed.is_set()
            client.shutdown(socket.SHUT_RDWR)
