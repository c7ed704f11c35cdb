"""Carries messages between a job and a worker, on threads, so that neither ever waits for the other to read."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any


class Outbox:
    """Sends messages over a connection, in order.

    All that are waiting go as one list. A busy Python process lets its other threads run only every few milliseconds,
    so one message at a time would limit a job to a few hundred a second.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver, daemon=True)
        self._thread.start()

    def send(self, message: object) -> None:
        """Queue a message, which must not be changed afterwards."""
        self._waiting.put(message)

    def close(self) -> None:
        """Have the thread end once it has sent what is waiting."""
        self._waiting.put(None)

    def wait_until_sent(self) -> None:
        """Wait for the thread to end, after `close`."""
        self._thread.join()

    def _deliver(self) -> None:
        is_open = True
        with contextlib.suppress(OSError):  # The other process has gone, which the receiving side reports.
            while is_open:
                messages = [self._waiting.get()]
                while not self._waiting.empty():
                    messages.append(self._waiting.get())
                is_open = all(message is not None for message in messages)
                self._connection.send([message for message in messages if message is not None])


def received(connection: Connection) -> Iterator[Any]:
    """Yield the messages that an Outbox sends to this connection, until the other process has gone."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            yield from connection.recv()
