"""A TCP relay in front of a real server on 127.0.0.1. While it is down, it refuses connections."""

import contextlib
import socket
import threading


class Gateway:
    def __init__(self, endpoint):
        self._upstream = ("127.0.0.1", int(endpoint.rpartition(":")[2]))
        self._address, self._sockets, self._timers = ("127.0.0.1", 0), [], []
        self.outages = {}
        """Bytes that bring it down when a request first holds them, each with the seconds; None is until `start`."""
        self.start()
        self.endpoint = f"http://127.0.0.1:{self._address[1]}"

    def start(self):
        listener = socket.create_server(self._address)
        self._address = listener.getsockname()
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def stop(self, seconds=None):
        sockets, self._sockets = self._sockets, []
        for own in sockets:
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)
            own.close()
        if seconds:
            self._timers.append(threading.Timer(seconds, self.start))
            self._timers[-1].start()

    def close(self):
        for timer in self._timers:
            timer.cancel()
        self.stop()

    def _accept(self, listener):
        sockets = self._sockets
        with contextlib.suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(self._upstream)
                sockets += [client, server]
                for own in (client, server):
                    own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._relay, args=[client, server, sockets, self.outages], daemon=True).start()
                threading.Thread(target=self._relay, args=[server, client, sockets, {}], daemon=True).start()

    def _relay(self, source, target, sockets, outages):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and sockets is self._sockets:
                if cue := next((cue for cue in list(outages) if cue in data), None):
                    self.stop(outages.pop(cue))
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
