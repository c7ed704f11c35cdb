"""`python -m MODULE` without its seconds of imports: the process is forked from a server that has done them.

Run as a script, this is the client. It hands over its arguments, environment and file descriptors, and ends as the
fork does. Signals do not reach the fork, so tests of those start their processes afresh.

The client must start quickly, so whatever only the server needs is imported inside its functions.
"""

import marshal
import os
import signal
import socket
import sys

JOB_MODULES = ["batchrun.cli.main", "batchrun.jobs.run", "numpy.ma", "tqdm", "multiprocessing.synchronize"]
PRELOADED = {
    "models": [
        *JOB_MODULES,
        "batchrun.jobs.session",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
    ],
    "stand-ins": [*JOB_MODULES, "benchmarks.stand_in_worker"],  # A smaller process forks faster.
}

_STANDARD_STREAMS = [0, 1, 2]
_MAX_DESCRIPTORS = len(_STANDARD_STREAMS) + 1  # A worker also has a connection to its parent.
_MAX_MESSAGE_BYTES = 1 << 20


def client_command(address):
    """Return what takes the place of `python -m`, for the server at this socket."""
    return [sys.executable, "-I", "-S", __file__, address]


def serve(descriptor, kind):
    """Import the modules of this kind, then fork for each client of the listening socket, until stdin is closed."""
    import gc
    import importlib
    import select

    from batchrun.jobs.quiet import quiet_libraries
    from batchrun.jobs.workers import process

    quiet_libraries()
    for module in PRELOADED[kind]:
        importlib.import_module(module)
    gc.freeze()  # A collection in a fork would touch, and so copy, every page.
    listener = socket.socket(fileno=descriptor)
    process.WORKER_COMMAND[:-1] = client_command(listener.getsockname())  # A job's workers start warm too.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Forks that have ended leave no zombies.
    while True:
        readable, _, _ = select.select([sys.stdin, listener], [], [])
        if sys.stdin in readable:
            return
        client, _ = listener.accept()
        with client:
            if os.fork() == 0:
                try:
                    _run_for(client)
                finally:
                    os._exit(0)


def _run_for(client):
    """In a fork, run the module that the client names, and send back its exit status."""
    import runpy
    import threading
    import traceback

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _take_place_of(client)
    threading.Thread(target=_end_with, args=[client], daemon=True).start()
    status = 0
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except SystemExit as system_exit:
        status = system_exit.code or 0
    except BaseException:
        status = 1
        traceback.print_exc()
    sys.stdout.flush()
    client.send(bytes([status]))


def _take_place_of(client):
    """Give this process the client's arguments, working folder, environment and file descriptors."""
    import time

    message, descriptors, _, _ = socket.recv_fds(client, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
    arguments, folder, environment = marshal.loads(message)
    sys.argv[:] = arguments
    os.chdir(folder)
    os.environ.update(environment)
    time.tzset()
    for stream in _STANDARD_STREAMS:
        os.dup2(descriptors[stream], stream)
    if len(descriptors) > len(_STANDARD_STREAMS):
        sys.argv[1] = str(descriptors[-1])  # The worker's connection has another number in this process.


def _end_with(client):
    """End this process when the client has gone, as it has after a kill."""
    if not client.recv(1):
        os._exit(0)


def _run_client(address, arguments):
    """Have the server run `python -m` with these arguments, and end in the same way as its fork."""
    is_worker = arguments[0].endswith("worker")
    connections = [int(arguments[1])] if is_worker else []
    message = marshal.dumps((arguments, os.getcwd(), dict(os.environ)))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [message], _STANDARD_STREAMS + connections)
        for connection in connections:
            os.close(connection)
        reply = server.recv(1)
        if reply:
            os._exit(reply[0])
    os.kill(os.getpid(), signal.SIGKILL)  # The fork sent no status, so it was killed.


if __name__ == "__main__":
    _run_client(address=sys.argv[1], arguments=sys.argv[2:])
