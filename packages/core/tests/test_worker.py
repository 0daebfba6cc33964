"""A worker ends with its parent and with nothing else, and its failures become errors."""

import os
import select
import signal
import subprocess
import sys
import threading

import pytest

from lowerdeck import LowerdeckError
from lowerdeck.backend import Remote, Worker, WorkerCrashError

only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's signals.")
forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

PATIENCE_SECONDS = 120

# It imports only the one module, since torch takes seconds to import.
PARENT = """
import os, pathlib, sys, threading, time
from lowerdeck.worker import Worker
busy, started = Worker("Test"), pathlib.Path(sys.argv[2])
pid = busy.call(os.getpid)
if sys.argv[1] == "fork" and not os.fork():
    sys.stdin.read()
    os._exit(0)
code = f"open({str(started)!r}, 'w').close(); sum(range(1 << 62))"
threading.Thread(target=busy.call, args=(exec, code)).start()
while not started.exists():
    time.sleep(0.01)
print(pid, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def worker():
    started = Worker("Test")
    yield started
    started.stop()


def test_a_worker_starts_without_torch(worker):
    assert not worker.call(eval, "'torch' in __import__('sys').modules")


def test_an_exception_is_quoted_with_the_output_and_the_worker_lives_on(worker):
    with pytest.raises(LowerdeckError, match="Test failed: division by zero\n  a hint"):
        worker.call(exec, "print('a hint', flush=True); 1 / 0")
    assert worker.call(abs, -2) == 2


def test_a_crash_is_an_error_and_a_shared_worker_is_replaced():
    first = Worker.shared("Test")
    assert Worker.shared("Test") is first
    with pytest.raises(WorkerCrashError, match=r"Test crashed \(exit status 7\)") as crash:
        first.call(os._exit, 7)
    assert crash.value.was_first_call
    with pytest.raises(WorkerCrashError, match="Test has ended"):
        first.call(abs, -2)
    assert Worker.shared("Test").call(abs, -2) == 2


@only_on_linux
@pytest.mark.parametrize("survivor", ["none", "fork"])
def test_a_worker_that_holds_the_gil_ends_with_a_killed_parent(survivor, tmp_path):
    command = [sys.executable, "-c", PARENT, survivor, tmp_path / "started"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        busy = os.pidfd_open(int(parent.stdout.readline()))
        parent.kill()
        has_ended = select.select([busy], [], [], PATIENCE_SECONDS)[0]
        if not has_ended:
            signal.pidfd_send_signal(busy, signal.SIGKILL)
        os.close(busy)
    assert has_ended


def test_a_worker_outlives_the_thread_that_started_it():
    started = []
    thread = threading.Thread(target=lambda: started.append(Worker("Test")))
    thread.start()
    thread.join()
    assert started[0].call(abs, -2) == 2
    started[0].stop()
    assert not started[0].is_alive


@only_on_linux
@forks
def test_a_fork_leaves_its_parents_worker_alone(worker):
    worker._requests.write(b"\x80\x05")  # The first bytes of a pickle, not yet flushed.
    if not (fork := os.fork()):
        try:
            worker._requests.flush()
            worker.stop()
            os._exit(worker.is_alive or Worker("Own").call(abs, -2) != 2)
        finally:
            os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0
    assert worker.call(abs, -3) == 3


@only_on_linux
@forks
@pytest.mark.long
def test_a_fork_during_a_call_gets_its_own_worker():
    numbers = Remote(list, [1, 1])
    with numbers._worker._lock:
        if not (fork := os.fork()):
            try:
                signal.alarm(PATIENCE_SECONDS)
                os._exit(Remote(list, [2]).call("count", 2) != 1)
            finally:
                os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0
    assert numbers.call("count", 1) == 2
