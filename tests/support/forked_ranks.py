"""Ranks that are forked from an interpreter which has imported torch already. That spares each about five seconds.

They are real processes, and run the real program with the environment, directory and output that a new one would
have. The ranks of a job come from different interpreters, so they share no hash seed. Commands that tests start in a
process of their own, such as the quickstart and the runs under `torchrun` and `srun`, start their ranks as usual.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

PROGRAM = "pipeline.ranks.program"


class Interpreter:
    """It forks one rank at a time, and reports its id and then its exit status."""

    def __init__(self):
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for pytest
            )

    def close(self):
        self.process.kill()
        self.process.wait()
        self.connection.close()


class Forker:
    """Stands in for the module `subprocess` where ranks are started."""

    DEVNULL, TimeoutExpired = subprocess.DEVNULL, subprocess.TimeoutExpired

    def __init__(self):
        self.idle = []

    def Popen(self, arguments, env, pass_fds, stdin, stdout):
        assert (arguments[1:-1], stdin) == (["-P", "-m", PROGRAM], self.DEVNULL), "a fork would differ from this call"
        return ForkedRank(self.idle.pop() if self.idle else Interpreter(), self.idle, env, [*pass_fds, stdout, 2])

    def close(self):
        while self.idle:
            self.idle.pop().close()


class ForkedRank:
    """As much of `subprocess.Popen` as a rank needs. Once it has ended, its interpreter is among the `idle` again."""

    def __init__(self, interpreter, idle, environment, descriptors):
        self._interpreter, self._idle, self._connection = interpreter, idle, interpreter.connection
        self._connection.send((environment, os.getcwd()))
        for descriptor in descriptors:
            send_handle(self._connection, descriptor, None)
        self.pid, self.returncode = self._connection.recv(), None

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._connection.poll(timeout):
                raise subprocess.TimeoutExpired(PROGRAM, timeout)
            self.returncode = self._connection.recv()
            self._idle.append(self._interpreter)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None and not self._connection.poll():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve(connection):
    gc.disable()
    import numpy as np
    import torch._dynamo  # which an optimizer imports

    import pipeline.training.fit  # noqa: F401
    from pipeline.ranks import program

    gc.freeze()
    gc.enable()
    while True:
        environment, folder = connection.recv()
        channel, out, errors = (recv_handle(connection) for _ in range(3))
        if not (pid := os.fork()):
            break
        for descriptor in (channel, out, errors):
            os.close(descriptor)
        connection.send(pid)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    connection.close()
    os.dup2(out, 1)
    os.dup2(errors, 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    torch.seed()  # or ranks would draw alike without being made to
    np.random.seed()
    program.main(str(channel))


if __name__ == "__main__":
    with contextlib.suppress(EOFError):  # the tests have ended
        serve(Connection(int(sys.argv[1])))
