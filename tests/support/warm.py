"""`python -m MODULE` without its seconds of imports: the process is forked from a server that has done them.

Run as a script, this is the client. It hands over its arguments, environment and descriptors, and ends with the fork.
Signals do not reach the fork, so tests of those start their processes afresh.
"""

import marshal
import os
import signal
import socket
import sys

JOB_MODULES = ["batchrun.cli.main", "batchrun.jobs.run", "numpy.ma", "tqdm", "multiprocessing.synchronize"]
PRELOADED = {
    "models": [
        *(*JOB_MODULES, "batchrun.jobs.session"),
        *("transformers.models.auto.tokenization_auto", "transformers.models.llama.modeling_llama"),
    ],
    "stand-ins": [*JOB_MODULES, "benchmarks.stand_in_worker"],  # A smaller process forks faster.
}


def client_command(address):
    return [sys.executable, "-I", "-S", __file__, address]


def serve(descriptor, kind):
    import gc
    import importlib
    import select

    from batchrun.jobs.quiet import quiet_libraries
    from batchrun.jobs.workers import process

    quiet_libraries()
    for module in PRELOADED[kind]:
        importlib.import_module(module)
    gc.freeze()
    listener = socket.socket(fileno=descriptor)
    process.WORKER_COMMAND[:-1] = client_command(listener.getsockname())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select.select([0, listener], [], [])[0]:  # Until its input is closed.
        with listener.accept()[0] as client:
            if os.fork() == 0:
                try:
                    _run_for(client)
                finally:
                    os._exit(0)


def _run_for(client):
    import runpy
    import threading
    import time
    import traceback

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, descriptors, _, _ = socket.recv_fds(client, 1 << 20, 4)
    sys.argv[:], folder, environment = marshal.loads(message)
    os.chdir(folder)
    os.environ.update(environment)
    time.tzset()
    for stream in range(3):
        os.dup2(descriptors[stream], stream)
    if descriptors[3:]:
        sys.argv[1] = str(descriptors[3])
    threading.Thread(target=lambda: client.recv(1) or os._exit(0), daemon=True).start()
    try:
        status = 0
        runpy.run_module(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        status = 1
        traceback.print_exc()
    sys.stdout.flush()
    client.send(bytes([status]))


if __name__ == "__main__":
    address, *arguments = sys.argv[1:]
    connections = [int(arguments[1])] if arguments[0].endswith("worker") else []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps((arguments, os.getcwd(), dict(os.environ)))], [0, 1, 2, *connections])
        for each in connections:
            os.close(each)
        if reply := server.recv(1):
            os._exit(reply[0])
    os.kill(os.getpid(), signal.SIGKILL)
