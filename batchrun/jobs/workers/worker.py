"""A worker process: loads the engine once, then answers the units that it pulls from the job."""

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
from batchrun.jobs.workers.protocol import Crashed, Failed, Hello, Load, Ready, Report
from batchrun.runtime.device.memory import collect_garbage_briefly, collect_garbage_rarely, keep_freed_memory
from batchrun.runtime.device.parent import end_with_parent
from batchrun.runtime.engines.interface import Engine

# Gets a way to say hello, which returns what to load, and a way to give notices.
Loader = Callable[[Callable[[Hello], Load], Callable[[str], None]], Engine]


def main(descriptor: int, load: Loader) -> None:
    connection = Connection(descriptor)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    end_with_parent()
    threading.Thread(target=_receive, args=(connection, inbox), daemon=True).start()
    quiet_libraries()

    def greet(hello: Hello) -> Load:
        connection.send(hello)
        return inbox.get()

    try:
        notices: list[str] = []
        engine = load(greet, notices.append)
        connection.send(Ready(engine.numerics, notices))
        _serve(engine, connection, inbox, notices)
    except JobError as error:
        connection.send(Failed(error))
    except ConnectionError:
        pass  # The job has gone.
    except Exception as error:
        if os.environ.get("BATCHRUN_DEBUG"):
            traceback.print_exc()
        connection.send(Crashed(f"{type(error).__name__}: {one_line(error)} (BATCHRUN_DEBUG=1 shows where)"))


def _receive(connection: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            inbox.put(connection.recv())
    finally:
        os._exit(0)  # The job has gone, so nobody would store our answers.


def load_real_engine(greet: Callable[[Hello], Load], notify: Callable[[str], None]) -> Engine:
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


def _serve(engine: Engine, connection: Connection, inbox: queue.SimpleQueue[Any], notices: list[str]) -> None:
    has_asked = True
    collect_garbage_briefly()
    while True:
        if has_asked and (engine.is_idle or not inbox.empty()):
            for number, key, query in inbox.get().requests:
                engine.submit(number, key, query)
            has_asked = False
        outcomes = engine.step()
        asks = not has_asked and engine.wants_more
        has_asked |= asks
        connection.send(Report(outcomes, asks, notices))
        notices.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]), load_real_engine)
