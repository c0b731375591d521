"""The `grounding` logger."""

import logging

log = logging.getLogger("grounding")


def log_to_stderr(level: int) -> None:
    log.setLevel(level)
    log.handlers, log.propagate = [logging.StreamHandler()], False
