"""Carries messages between the job's process and a worker. A thread does the sending, so the sender never blocks."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any


class Outbox:
    """Sends messages over a connection, in order.

    All queued messages are sent together as one list. A busy Python process switches threads only every few
    milliseconds, so sending them one at a time would limit a job to a few hundred messages a second.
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
        """Tell the sending thread to stop once it has sent the queued messages."""
        self._waiting.put(None)  # None marks the end, and is not sent.

    def wait_until_sent(self) -> None:
        """Wait for the sending thread to stop. Call `close` first."""
        self._thread.join()

    def _deliver(self) -> None:
        is_open = True
        # An OSError means that the other process has exited. The code that reads from the connection handles that.
        with contextlib.suppress(OSError):
            while is_open:
                messages = [self._waiting.get()]
                while not self._waiting.empty():
                    messages.append(self._waiting.get())
                is_open = all(message is not None for message in messages)
                self._connection.send([message for message in messages if message is not None])


def received(connection: Connection) -> Iterator[Any]:
    """Yield the messages that an Outbox sends to this connection, until the other process exits."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            yield from connection.recv()
