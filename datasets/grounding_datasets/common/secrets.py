"""Removes what must not be shared (passwords, signatures, the home folder) from text that is stored or shown."""

import os
import re
from typing import Any

_URL = re.compile(r"(?<!\w)(\w+)://(?:([^/\s?]*)@)?([^\s?]*)(?:\?([^\s\"']*))?")
_VARIABLE = r"\$\{\w+\}"
_HARMLESS_LOGIN = re.compile(rf"([^:]*:)?{_VARIABLE}")
_HARMLESS_PARAMETER = re.compile(rf"([\w-]+=)?{_VARIABLE}|(download|raw|dl)=(true|1)")


def without_secrets(text: str) -> str:
    """Drop the login and the query of each URL, and write the home folder as `~`. References to `${NAME}` stay."""
    if "://" in text:
        text = _URL.sub(_public_url, text)
    home = os.path.expanduser("~").rstrip("/\\")
    if home and home in text:
        text = re.sub(rf"(?:(?<=file://)|(?<![\w/.~+}}])){re.escape(home)}(?![\w-]|\.\w)", "~", text)
    return text


def without_secrets_in(value: Any) -> Any:
    """A copy of a JSON-like value with `without_secrets` applied to each string."""
    if isinstance(value, dict):
        return {without_secrets_in(key): without_secrets_in(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets_in(inner) for inner in value]
    return without_secrets(value) if isinstance(value, str) else value


def _public_url(match: re.Match[str]) -> str:
    scheme, login, path, query = match.groups()
    # In other stores, `container@account` is an address and `?` is a wildcard.
    is_web = scheme.lower() in ("http", "https")
    url = f"{scheme}://"
    if login and (_HARMLESS_LOGIN.fullmatch(login) or not (is_web or ":" in login)):
        url += f"{login}@"
    url += path
    if query is not None:
        is_wildcard = not is_web and "=" not in query
        if is_wildcard or all(map(_HARMLESS_PARAMETER.fullmatch, query.split("&"))):
            url += f"?{query}"
    return url
