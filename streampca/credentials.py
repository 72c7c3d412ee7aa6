"""Credentials: kept out of all text, and lent to the URLs of one call."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

StorageOptions = Mapping[str, Any]

# A password may hold a slash or an @ as it was typed. A lone name is a token on the web, but a
# container elsewhere, as in abfs://container@account.
_LOGIN = re.compile(
    r"(:/+)[^/@:[]*:(?!:|\d+[/?])[^@]*@(?:[^/@?]*@)*|((?:(?<=http)|(?<=https)):/+)(?:[^/@?]*@)+",
    re.IGNORECASE,
)
# One slash is enough, since pathlib makes that of a URL that was taken for a path.
_URL_IN_TEXT = re.compile(r"(?<![\w+.-])[\w+.-]{2,}:/\S*[^\s.,;:?)\]'\"]")

_storage_options: ContextVar[StorageOptions | None] = ContextVar("storage_options", default=None)


def redacted_url(url: str) -> str:
    """Return a URL without its login and its query, either of which may hold a secret."""
    return _LOGIN.sub(r"\1\2", url).partition("?")[0]


def redacted(text: str) -> str:
    """Return a message with every URL in it redacted."""
    return _URL_IN_TEXT.sub(lambda found: redacted_url(found[0]), text)


@contextmanager
def using_storage_options(options: StorageOptions | None) -> Iterator[None]:
    """Give fsspec's `options` to every URL that this thread names inside the block.

    Each URL keeps them from then on, and so takes them to whichever worker opens it.
    """
    token = _storage_options.set(options)
    try:
        yield
    finally:
        _storage_options.reset(token)


def current_storage_options() -> StorageOptions:
    return _storage_options.get() or {}
