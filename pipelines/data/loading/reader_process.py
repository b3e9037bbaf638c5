"""A `Reader` in a process of its own, which keeps its Python off the training process's interpreter lock.

The process is a new interpreter. A fork would hold on to a copy of every weight that training then changes.
"""

import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import numpy as np

from ...runtime.errors import SvfaceError
from ...runtime.outages import PAUSE, StorageUnavailable
from ..formats.open_file import raise_open_file_limit
from .reader import BatchPlan, Form, Prepared, Reader

SILENT_SECONDS = 30.0  # a hard NFS mount gives no error in an outage: it keeps the read waiting
LARGE_BUFFER = 1 << 16
# Terminals and SLURM signal every process of a job, and the rank still needs batches until it has saved.
BLOCKED_SIGNALS = signal.valid_signals() - {signal.SIGTSTP, signal.SIGCONT}


class ReaderProcess:
    """Starts the reader process, and asks it for batches over a socket."""

    def __init__(self, plan: BatchPlan) -> None:
        self._plan = plan
        self._socket, self._other_end = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._process: subprocess.Popen[bytes] | None = None
        self._has_plan = self._is_overdue = False

    def start(self) -> None:
        """Start the process, unless it has been started. This does not wait for it."""
        if self._process:
            return
        descriptor = self._other_end.fileno()
        lean = {"OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)  # the process inherits it
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(descriptor), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor, *self._plan.dataset.descriptors()],
                env=os.environ | lean | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._other_end.close()

    def get(self, number: int, form: Form, then: Form) -> Prepared:
        """Return a batch as `Reader.get` does. A read that stays silent for long is an outage."""
        self.start()
        try:
            if not self._has_plan:
                _send(self._socket, self._plan)
                self._has_plan = _receive(self._socket)
            if not self._is_overdue:
                _send(self._socket, (number, form, then))
            self._is_overdue = not self._selector.select(PAUSE if self._is_overdue else SILENT_SECONDS)
            if self._is_overdue:
                paths = ", ".join(map(str, self._plan.dataset.paths))
                raise StorageUnavailable(f"{paths}: has not answered a read for over {SILENT_SECONDS:g} s")
            answer = _receive(self._socket)
        except (EOFError, ConnectionError) as error:
            raise SvfaceError(
                f"The process that reads the training data has ended with status {self._kill()}. "
                "If it was killed (-9), the node may be out of memory."
            ) from error
        if isinstance(answer, SvfaceError):
            raise answer
        return answer

    def interrupt(self) -> None:
        """From any thread, make `get` fail now and from now on."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._kill()
        for each in self._selector, self._socket, self._other_end:
            each.close()

    def _kill(self) -> int | None:
        if self._process:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # a read from a lost disk cannot be ended
                return self._process.wait(5)
        return None


def _send(connection: socket.socket, message: object) -> None:
    """Send a message. Large arrays go beside the pickle, so the kernel copies them with the lock released."""
    large: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= LARGE_BUFFER:
            large.append(buffer.raw())
        return not is_large

    body = pickle.dumps(message, 5, buffer_callback=is_in_band)
    head = pickle.dumps((body, [each.nbytes for each in large]))
    connection.sendall(len(head).to_bytes(8) + head)
    for piece in large:
        connection.sendall(piece)


def _receive(connection: socket.socket) -> Any:
    def take(size: int) -> memoryview:
        rest = whole = np.empty(size, np.uint8).data
        while rest:
            if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return whole

    body, sizes = pickle.loads(take(int.from_bytes(take(8))))
    return pickle.loads(body, buffers=list(map(take, sizes)))


def _serve(connection: socket.socket) -> None:
    reader = Reader(_receive(connection))
    answer: object = True
    while True:
        _send(connection, answer)
        try:
            answer = reader.get(*_receive(connection))
        except SvfaceError as error:
            answer = error


def _exit_with_parent(parent: int) -> None:
    """Exit once the parent has ended. A hanging read or a fork of the parent hides the closed socket."""
    while os.getppid() == parent:
        time.sleep(PAUSE)
    os._exit(0)


if __name__ == "__main__":
    raise_open_file_limit()  # for a set of thousands of shards
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    # os._exit, since Python's own exit would wait for the reading threads.
    try:
        _serve(socket.socket(fileno=descriptor))
    except (EOFError, ConnectionError):
        os._exit(0)
    except Exception:
        traceback.print_exc()
        os._exit(1)
