"""The `grounding` logger."""

import logging

from grounding_datasets.common.secrets import without_secrets


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), ()
    return True


log = logging.getLogger("grounding")
log.addFilter(_hide_secrets)


def log_to_stderr(level: int) -> None:
    log.setLevel(level)
    log.handlers, log.propagate = [logging.StreamHandler()], False
