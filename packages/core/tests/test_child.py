"""Vela's process and the runners' worker end with their parent, and with nothing else."""

import os
import select
import signal
import subprocess
import sys
import threading

import pytest

from lowerdeck.backend import ChildProcess, Remote, child, worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux ends a busy child.")

ECHO = "[print(line, end='', flush=True) for line in sys.stdin]"
PATIENCE_SECONDS = 120

# It loads only the one module, since torch takes seconds to import.
PARENT = f"""
import os, runpy, sys
module = runpy.run_path({child.__file__!r})
busy = module["ChildProcess"]("print(flush=True); sum(range(1 << 62))")
busy.replies.readline()
if sys.argv[1] == "fork" and not os.fork():
    sys.stdin.read()
    os._exit(0)
print(busy.pid, flush=True)
sys.stdin.read()
"""


def echoed(process, line):
    process.requests.write(line)
    process.requests.flush()
    return process.replies.readline()


@pytest.mark.parametrize("survivor", ["none", "fork"])
def test_a_child_that_holds_the_gil_ends_with_a_killed_parent(survivor):
    command = [sys.executable, "-c", PARENT, survivor]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        busy = os.pidfd_open(int(parent.stdout.readline()))
        parent.kill()
        has_ended = select.select([busy], [], [], PATIENCE_SECONDS)[0]
        if not has_ended:
            signal.pidfd_send_signal(busy, signal.SIGKILL)
        os.close(busy)
    assert has_ended


def test_a_child_outlives_the_thread_that_started_it():
    started = []
    thread = threading.Thread(target=lambda: started.append(ChildProcess(ECHO)))
    thread.start()
    thread.join()
    assert echoed(started[0], b"alive\n") == b"alive\n"
    started[0].stop()
    assert not started[0].is_alive


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_leaves_its_parents_child_alone():
    process = ChildProcess(ECHO)
    process.requests.write(b"half")
    if not (fork := os.fork()):
        try:
            process.requests.flush()
            process.stop()
            os._exit(process.is_alive or echoed(ChildProcess(ECHO), b"own\n") != b"own\n")
        finally:
            os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0
    assert echoed(process, b" and half\n") == b"half and half\n"
    process.stop()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_during_a_call_of_the_worker_gets_its_own():
    numbers = Remote(list, [1, 1])
    with worker._lock:
        if not (fork := os.fork()):
            try:
                signal.alarm(PATIENCE_SECONDS)
                os._exit(Remote(list, [2]).call("count", 2) != 1)
            finally:
                os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0
    assert numbers.call("count", 1) == 2
