"""Connections to OpenAI-compatible servers. A server gets the key that is meant for it, and no other secret."""

import ipaddress
import os
import re
import ssl
from functools import cache

import httpx2
import openai

from warpsmith.errors import InputError

_PLAIN_HEADER = re.compile(r"host|accept.*|connection|content-.*|user-agent|authorization|x-stainless-.*")


@cache
def tls() -> ssl.SSLContext:
    """Loading the certificates takes longer than a request on the same machine."""
    return httpx2.create_ssl_context()


def read_key(variable: str | None) -> str:
    """Empty if no variable is named."""
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (key and key.isascii() and key.isprintable()):
        raise InputError(f"${variable} holds no key")
    return key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def client_for(base_url: str, key: str, *, openais_own: bool = False) -> openai.AsyncOpenAI:
    """It neither retries nor times out: both are for its caller to count.

    The SDK adds the organization, the project and $OPENAI_CUSTOM_HEADERS from the environment. Those belong with
    $OPENAI_API_KEY, so only `openais_own` endpoint gets them.
    """

    async def strip(request: httpx2.Request) -> None:
        for name in [name for name in request.headers if not _PLAIN_HEADER.fullmatch(name)]:
            del request.headers[name]

    http = httpx2.AsyncClient(
        verify=tls(),
        limits=httpx2.Limits(max_connections=None),
        follow_redirects=True,  # to another host, it leaves the key out
        event_hooks={"request": [] if openais_own else [strip]},
    )
    key = key or "none"
    headers = {} if openais_own else {"Authorization": f"Bearer {key}"}
    return openai.AsyncOpenAI(
        base_url=base_url, api_key=key, max_retries=0, timeout=None, default_headers=headers, http_client=http
    )
