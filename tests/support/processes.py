"""Child processes that end with the test, or with the test run if that is killed."""

import os
import queue
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Undertaker:
    """Runs a shell script when this process dies, however it dies. The arguments are the script's $1, $2, ..."""

    def __init__(self, script, *arguments):
        self._shell = subprocess.Popen(
            ["sh", "-c", f"read _; {script}", "undertaker", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def dismiss(self):
        self._shell.kill()
        self._shell.wait()
        self._shell.stdin.close()


class Child(subprocess.Popen):
    """Python running ``code`` (indented as you like, or a Path), in a process group of its own.

    ``sys.argv[1:]`` are the arguments, ``env`` adds to the environment, and the child can import ``tests``. Its
    output is unbuffered and read with :meth:`line`. Its errors go to the test's own, unless ``stderr`` is given.
    """

    def __init__(self, code, *arguments, env=None, **options):
        program = [str(code)] if isinstance(code, Path) else ["-c", textwrap.dedent(code)]
        super().__init__(
            [sys.executable, "-u", *program, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )
        self._undertaker = Undertaker('kill -KILL "-$1"', self.pid)
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, name=f"output-of-{self.pid}", daemon=True)
        self._reader.start()

    def _read(self):
        with self.stdout:
            for line in self.stdout:
                self._lines.put(line.rstrip("\n"))
        self._lines.put(None)

    def _next(self, timeout):
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            raise AssertionError(f"the child printed nothing for {timeout} s") from None
        if line is None:
            self._lines.put(None)
        return line

    def line(self, timeout=30):
        """The next line that the child prints."""
        line = self._next(timeout)
        assert line is not None, f"the child ended with status {self.wait(timeout)}"
        return line

    def tell(self, line=""):
        """Answer the child's ``input()``."""
        print(line, file=self.stdin, flush=True)

    def finish(self, timeout=30, status=0):
        """Wait until the child ends with this status, and return the lines not read yet."""
        assert self.wait(timeout) == status, f"the child ended with status {self.returncode}, not {status}"
        return list(iter(lambda: self._next(timeout), None))

    def end(self):
        """Kill the child and whatever it forked."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        self._undertaker.dismiss()
        self._reader.join(10)
        with suppress(BrokenPipeError):
            self.stdin.close()
