"""Ask a helper process whether two formulas are equivalent.

SymPy can spend hours inside one C call on a tower of powers. Only a process can be stopped there.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

MAX_FORMULA_LENGTH = 500

_SCRIPT = Path(__file__).with_name("algebra_helper.py")
_START_SECONDS = 120
# The helper ends itself after a limit of processor time, which a busy machine does not use up.
_BACKSTOP_SECONDS = 20
_MAX_REMEMBERED = 4096


class _Helper:
    """One process, started on first use and again after each formula that kills it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._intractable: set[str] = set()

    def equivalent(self, a: str, b: str) -> bool:
        with self._lock:
            if a in self._intractable or b in self._intractable:
                return False
            # Each is tried alone first, so that a hopeless formula costs one time limit, not one a pair.
            for formula in (a, b):
                if self._ask([formula]) is None:
                    if len(self._intractable) >= _MAX_REMEMBERED:
                        self._intractable.clear()
                    self._intractable.add(formula)
                    return False
            return bool(self._ask([a, b]))

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with suppress(OSError), process:  # Closes the pipes and waits.
                pass

    def _ask(self, formulas: list[str]) -> bool | None:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._start()
        return self._exchange(formulas, _BACKSTOP_SECONDS)

    def _start(self) -> None:
        # Running the file imports neither Moot nor the caller's script, which so needs no __main__ guard.
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(_SCRIPT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if self._exchange([], _START_SECONDS) is None:
            raise RuntimeError(f"Math-Verify did not start; to see why, run: {sys.executable} -P {_SCRIPT}")

    def _exchange(self, formulas: list[str], seconds: float) -> bool | None:
        """The helper's reply, or None if it died first."""
        process = self._process
        assert process and process.stdin and process.stdout
        backstop = threading.Timer(seconds, process.kill)
        backstop.daemon = True
        backstop.start()
        reply = b""
        try:
            with suppress(OSError):
                process.stdin.write(json.dumps(formulas).encode() + b"\n")
                process.stdin.flush()
                reply = process.stdout.readline()
        finally:
            backstop.cancel()
            if not reply:  # Also after Ctrl-C: a late reply must not answer the next question.
                self.stop()
        return reply.strip() == b"true" if reply else None


_helper = _Helper()
atexit.register(_helper.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helper.forget)


def equivalent(a: str, b: str) -> bool:
    """False also when a formula cannot be parsed, or is too costly to compare."""
    return _equivalent(min(a, b), max(a, b))


@lru_cache(maxsize=_MAX_REMEMBERED)
def _equivalent(a: str, b: str) -> bool:
    return _helper.equivalent(a, b)
