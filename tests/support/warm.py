"""A fast replacement for `python -m MODULE`, which forks from a "warm" server that has already done the slow imports.

Run as a script, this file is the client. It sends its arguments, environment and file descriptors to the server's fork,
and exits with the fork's status. It does not forward signals, so tests of signal handling must start a fresh process.

The client must start quickly, so whatever only the server needs is imported inside its functions.
"""

import marshal
import os
import signal
import socket
import sys

JOB_MODULES = ["batchrun.cli.main", "batchrun.jobs.run", "numpy.ma", "tqdm", "multiprocessing.synchronize"]
# Each kind of server imports these modules. "models" is for jobs that load a model, and "stand-ins" is for jobs whose
# workers answer without one.
PRELOADED = {
    "models": [
        *JOB_MODULES,
        "batchrun.jobs.session",
        "batchrun.runtime.own_engines",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
    ],
    "stand-ins": [*JOB_MODULES, "benchmarks.stand_in_worker"],  # A smaller process forks faster.
}

_STANDARD_STREAMS = [0, 1, 2]
_MAX_DESCRIPTORS = len(_STANDARD_STREAMS) + 1  # A worker also has a connection to its parent.
_MAX_MESSAGE_BYTES = 1 << 20


def client_command(address):
    """Return the command to use in place of `python -m`, for the server at this socket address."""
    # -I (isolated mode) and -S (no `site` import) keep Python's start-up short.
    return [sys.executable, "-I", "-S", __file__, address]


def serve(descriptor, kind):
    """Import the modules in `PRELOADED[kind]`, then fork once for each client, until stdin is closed.

    `descriptor` is the file descriptor of a socket that is already listening.
    """
    import gc
    import importlib
    import select

    from batchrun.jobs.quiet import quiet_libraries
    from batchrun.jobs.workers import process

    quiet_libraries()
    for module in PRELOADED[kind]:
        importlib.import_module(module)
    gc.freeze()  # A garbage collection in a fork would touch, and so copy, every memory page.
    listener = socket.socket(fileno=descriptor)
    # Fork a job's workers from this server too. The command's last item, the worker's module name, is kept.
    process.WORKER_COMMAND[:-1] = client_command(listener.getsockname())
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

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Undo the server's setting, so that we can wait for our children.
    _take_place_of(client)
    threading.Thread(target=_exit_on_disconnect, args=[client], daemon=True).start()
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
        # A worker's first argument is the descriptor of its connection, which has a different number in this process.
        sys.argv[1] = str(descriptors[-1])


def _exit_on_disconnect(client):
    """Exit this process when the client disconnects, for example because it was killed."""
    if not client.recv(1):
        os._exit(0)


def _run_client(address, arguments):
    """Have the server run `python -m` with these arguments, and exit with the same status as its fork."""
    is_worker = arguments[0].endswith("worker")
    # A worker's first argument is the descriptor of its connection to the parent, so the fork needs that too.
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
