"""A worker process. It loads the engine once, and then answers the batches that it asks its job for."""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from batchrun.core.errors import JobError, one_line
from batchrun.jobs.quiet import quiet_libraries
from batchrun.jobs.workers.channel import Outbox, received
from batchrun.jobs.workers.protocol import Crashed, Failed, Hello, Load, Ready, Report, WorkBatch
from batchrun.runtime.device.memory import collect_garbage_briefly, collect_garbage_rarely, keep_freed_memory
from batchrun.runtime.device.parent import end_with_parent
from batchrun.runtime.engines.interface import Engine

Greet = Callable[[Hello], Load]  # Says hello to the job, and returns what the job wants loaded.
Notify = Callable[[str], None]  # Gives the user a notice.
Loader = Callable[[Greet, Notify], Engine]


def main(descriptor: int, load: Loader) -> None:
    """Serve the job at the other end of this socket, with the engine that `load` returns."""
    connection = Connection(descriptor)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    outbox = Outbox(connection)
    end_with_parent()
    threading.Thread(target=_receive, args=(connection, inbox), daemon=True).start()
    quiet_libraries()

    def greet(hello: Hello) -> Load:
        outbox.send(hello)
        return inbox.get()

    try:
        notices: list[str] = []
        engine = load(greet, notices.append)
        outbox.send(Ready(engine.numerics, _taken(notices)))
        serve(engine, inbox, outbox.send, notices)
    except JobError as error:
        outbox.send(Failed(error))
    except Exception as error:
        if os.environ.get("BATCHRUN_DEBUG"):
            traceback.print_exc()
        outbox.send(Crashed(f"{type(error).__name__}: {one_line(error)} (BATCHRUN_DEBUG=1 shows where)"))
    outbox.close()
    outbox.wait_until_sent()


def _receive(connection: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    try:
        for message in received(connection):
            inbox.put(message)
    finally:
        os._exit(0)  # The job has gone, so nobody would store our answers.


def load_real_engine(greet: Greet, notify: Notify) -> Engine:
    """Return the engine that the job names, on the devices that this process was given."""
    collect_garbage_rarely()
    # Imported late, so that the process already ends with its job during the seconds that this takes.
    from batchrun.runtime.device.hardware import assigned_devices, native_precision
    from batchrun.runtime.engines.loading import load_named_engine

    devices = assigned_devices()
    load = greet(Hello(native_precision(devices)))
    engine = load_named_engine(load.load_config, devices, notify, load.memory_sharers)
    keep_freed_memory()
    collect_garbage_rarely()
    return engine


def serve(
    engine: Engine, inbox: queue.SimpleQueue[WorkBatch], send: Callable[[Report], None], notices: list[str]
) -> None:
    """Step the engine for ever, and report after each step. `notices` is where the engine leaves its notices."""
    has_asked = True  # Ready asks for the first batch.
    collect_garbage_briefly()
    while True:
        if has_asked and (engine.is_idle or not inbox.empty()):
            for number, key, query in inbox.get().submissions():
                engine.submit(number, key, query)
            has_asked = False
        outcomes = engine.step()
        wants_batch = not has_asked and engine.wants_more
        if wants_batch:
            has_asked = True
        send(Report.of_step(outcomes, wants_batch, _taken(notices)))


def _taken(notices: list[str]) -> list[str]:
    """Empty the list, and return what it held."""
    taken = notices.copy()
    notices.clear()
    return taken


if __name__ == "__main__":
    main(int(sys.argv[1]), load_real_engine)
