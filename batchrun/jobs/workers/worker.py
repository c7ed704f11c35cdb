"""A worker process. It loads the engine once, then asks the job's main process for batches and answers them."""

import os
import queue
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from batchrun.core.errors import JobError, one_line
from batchrun.jobs.quiet import quiet_libraries
from batchrun.jobs.workers.channel import Outbox, received
from batchrun.jobs.workers.protocol import Crashed, Failed, FollowUps, Hello, Load, Ready, Report, WorkBatch
from batchrun.runtime.device.memory import collect_garbage_briefly, collect_garbage_rarely, keep_freed_memory
from batchrun.runtime.device.parent import end_with_parent
from batchrun.runtime.engines.interface import Engine

Greet = Callable[[Hello], Load]  # Sends Hello to the job, and returns its reply, which names the model to load.
Notify = Callable[[str], None]  # Queues a message for the user.
Loader = Callable[[Greet, Notify], Engine]


def main(descriptor: int, load: Loader) -> None:
    """Answer requests with the engine that `load` returns. `descriptor` is a socket connected to the job."""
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
        outbox.send(Ready(engine.numerics, _drain(notices)))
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
        os._exit(0)  # The job's process has exited, so nothing would store further answers.


def load_real_engine(greet: Greet, notify: Notify) -> Engine:
    """Return the engine that the job names, on the devices that this process was given."""
    collect_garbage_rarely()
    # These imports take seconds. They come after `main` has arranged for this process to exit when its parent does.
    from batchrun.runtime.device.hardware import assigned_devices, native_precision
    from batchrun.runtime.engines.loading import load_named_engine

    devices = assigned_devices()
    load = greet(Hello(native_precision(devices)))
    engine = load_named_engine(load.load_config, devices, notify, load.memory_sharers)
    keep_freed_memory()
    collect_garbage_rarely()  # The second call makes the collector also skip the objects created during loading.
    return engine


def serve(
    engine: Engine,
    inbox: queue.SimpleQueue[WorkBatch | FollowUps],
    send: Callable[[Report], None],
    notices: list[str],
) -> None:
    """Step the engine for ever, and send a report after each step. The engine appends its messages to `notices`."""
    has_asked = True  # The Ready message has already asked for the first batch.
    collect_garbage_briefly()  # This tunes the collector for short pauses.
    batches: deque[WorkBatch] = deque()  # The job sends a fast worker some in advance.
    while True:
        # Block on the inbox only if there is nothing to do. Otherwise keep stepping until the batch has arrived.
        while not inbox.empty() or (has_asked and engine.is_idle and not batches):
            message = inbox.get()
            if isinstance(message, FollowUps):
                _submit(message.work, engine)
            else:
                batches.append(message)
        if has_asked and batches:
            _submit(batches.popleft(), engine)
            has_asked = False
        outcomes = engine.step()
        wants_batch = not has_asked and engine.wants_more
        if wants_batch:
            has_asked = True
        send(Report.of_step(outcomes, wants_batch, _drain(notices)))


def _submit(work: WorkBatch, engine: Engine) -> None:
    for number, key, query in work.submissions():
        engine.submit(number, key, query)


def _drain(notices: list[str]) -> list[str]:
    """Empty the list, and return what it held."""
    drained = notices.copy()
    notices.clear()
    return drained


if __name__ == "__main__":
    main(int(sys.argv[1]), load_real_engine)
