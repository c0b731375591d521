"""Ctrl-C and SIGTERM, put off until the work in hand is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class StopRequest:
    signal: int = 0


def stop(number: int, _: Any = None) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def deferred_stop(notify: Callable[[], object] = lambda: None) -> Iterator[StopRequest]:
    """Put off a stop until the block ends, which it should do soon after a request. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int, _: Any) -> None:
        if number == request.signal == signal.SIGINT:
            stop(number)
        request.signal = request.signal or number
        notify()

    # Only the main thread can have handlers. A signal that the caller ignores, as under nohup, stays ignored.
    heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in heeded if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if request.signal:
        stop(request.signal)
