"""Take out of a server's error whatever it repeats of the request's headers and URL, since any of it may be a key."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

from beamviz.text.words import without_folders

#: Headers that every client sends, whose values are no secret.
_PLAIN_HEADER = re.compile(r"accept.*|content-.*|connection|host|user-agent|x-stainless-.*")
_PLAIN_PATH = {"chat", "completion", "completions", "models", "props", "tokenize", "detokenize", "generate", "show"}
_SHORTEST_SECRET = 5  # a shorter value, such as "none", is a placeholder
_LONGEST_MESSAGE = 300


def secrets_of(request: Any) -> set[str]:
    """List each part of an HTTP request that may be a secret, in every spelling in which it may come back."""
    url = request.url
    values = [url.username, url.password, *(value for _, value in url.params.multi_items())]
    values += [part for part in url.path.split("/") if part not in _PLAIN_PATH]
    for name, value in request.headers.multi_items():
        if not _PLAIN_HEADER.fullmatch(name):
            # "Bearer abc" and "session=abc; user=def" may come back whole or in parts.
            values += [value, *re.split(r"[\s;,=]", value.removeprefix("Bearer "))]

    spellings = set()
    for value in values:
        in_json = json.dumps(value)[1:-1]
        spellings |= {value, unquote(value), quote(value, safe=""), in_json, in_json.replace("/", "\\/")}
    return {spelling for spelling in spellings if len(spelling) >= _SHORTEST_SECRET}


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """Hide some secrets and any absolute path in a text, and then shorten it."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[hidden]")
    return without_folders(text)[:_LONGEST_MESSAGE]
