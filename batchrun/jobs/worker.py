"""A worker process: loads the engine once, then answers the units that it pulls from the job."""

import ctypes
import os
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from batchrun import __version__
from batchrun.errors import JobError, one_line
from batchrun.jobs.protocol import Failed, Hello, Load, Ready, Report
from batchrun.jobs.quiet import quiet_libraries

if TYPE_CHECKING:
    from batchrun.runtime.engine import Engine

_PR_SET_PDEATHSIG = 1


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    if sys.platform == "linux":  # Works even while the interpreter is stuck in a kernel.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_receive, args=(connection, inbox), daemon=True).start()
    quiet_libraries()
    try:
        _serve(_load(connection, inbox), connection, inbox)
    except JobError as error:
        connection.send(Failed(error))
    except ConnectionError:
        pass  # The job has gone.
    except Exception as error:
        if os.environ.get("BATCHRUN_DEBUG"):
            traceback.print_exc()
        problem = f"a worker failed with {type(error).__name__}: {one_line(error)} (BATCHRUN_DEBUG=1 shows where)"
        connection.send(Failed(JobError(problem)))


def _receive(connection: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            inbox.put(connection.recv())
    finally:
        os._exit(0)  # The job has gone, so nobody would store our answers.


def _load(connection: Connection, inbox: queue.SimpleQueue[Any]) -> "Engine":
    # Imported late, so that the process already ends with its job during the seconds that this takes.
    import torch
    import transformers

    from batchrun.runtime.loading import load_engine, native_precision

    gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpu and not torch.cuda.is_available():
        raise JobError(f"the GPU {gpu} cannot be used; check CUDA_VISIBLE_DEVICES and --devices")
    device = torch.device("cuda" if gpu else "cpu")
    connection.send(Hello(native_precision(device)))
    load: Load = inbox.get()
    notices: list[str] = []
    engine = load_engine(load.checkpoint, device, load.precision, load.options, notices.append, load.memory_sharers)
    numerics: dict[str, str | None] = {
        "device": torch.cuda.get_device_name() if gpu else "cpu",
        "kernels": f"{engine.decoder.kernels.name} {str(engine.decoder.kernels.dtype).removeprefix('torch.')}",
        "execution": engine.execution,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "batchrun": __version__,
    }
    connection.send(Ready(numerics, notices))
    return engine


def _serve(engine: "Engine", connection: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    has_asked = True
    while True:
        if has_asked and (engine.is_idle or not inbox.empty()):
            for number, key, query in inbox.get().requests:
                engine.submit(number, key, query)
            has_asked = False
        outcomes = engine.step()
        asks = not has_asked and engine.wants_more
        has_asked |= asks
        connection.send(Report(outcomes, asks))


if __name__ == "__main__":
    main(int(sys.argv[1]))
