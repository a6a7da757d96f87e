"""Parsing and checking URLs, headers and proxies. No error here quotes a secret."""

from __future__ import annotations

import base64
import ipaddress
import re
import socket
import urllib.request
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

from wsqueue.core import checks

Headers = Mapping[str, str] | Iterable[tuple[str, str]]

TOKEN = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_NAME = re.compile(r"[-\w]{1,63}(\.[-\w]{1,63})*\.?", re.ASCII)
_IPV6 = re.compile(r"[-\w.:%]+", re.ASCII)
_ENDS_IN_NUMBER = re.compile(r"(^|\.)(\d+|0x[0-9a-f]*)\.?$")
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_URL_PUNCTUATION = "%/?:@!$&'()*+,;=[]|"
_DEFAULT_PORTS = {"ws": 80, "wss": 443, "http": 80}
_OWN_HEADERS = ("connection", "upgrade")


@dataclass(frozen=True)
class Address:
    """A URL taken apart. As text it shows the scheme, host and port alone."""

    scheme: str
    host: str
    port: int
    resource: str = field(repr=False)
    authorization: str | None = field(repr=False)  # the header value for the URL's user:pass@

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def host_header(self) -> str:
        return self.authority.removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")

    @property
    def host_to_look_up(self) -> str:
        """Every name under ``localhost`` is this machine, which not every system's resolver knows."""
        return "localhost" if _is_localhost(self.host) else self.host

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


def parse_url(url: object, argument: str = "url", schemes: tuple[str, ...] = ("ws", "wss")) -> Address:
    if not isinstance(url, str):
        raise TypeError(f"{argument} must be a str, not {type(url).__name__}")
    url = url.strip()
    if _CONTROL.search(url) or "\t" in url:
        raise ValueError(f"{argument} must not contain control characters")
    if url.partition("://")[0].lower() not in schemes:
        raise ValueError(f"{argument} must start with {' or '.join(f'{scheme}://' for scheme in schemes)}")
    hint = " (percent-encode any / ? # [ ] in a password)" if "@" in url else ""
    try:
        parts = urlsplit(url)
        host = _host(parts.netloc.rpartition("@")[2])
    except (ValueError, OSError):
        raise ValueError(f"{argument} needs a valid host, as in {schemes[-1]}://example.com{hint}") from None
    try:
        port = parts.port
    except ValueError:
        port = 0
    if port == 0:
        raise ValueError(f"{argument} needs a valid port, from 1 to 65535{hint}")
    if "#" in url:
        raise ValueError(f"{argument} must not have a fragment: write # as %23")
    resource = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe=_URL_PUNCTUATION)
    authorization = None
    if parts.username or parts.password:
        credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        authorization = f"Basic {base64.b64encode(credentials).decode()}"
    return Address(parts.scheme, host, port or _DEFAULT_PORTS[parts.scheme], resource, authorization)


def _host(authority: str) -> str:
    """The host in ASCII, as the URL standard has browsers read it. Raises a ValueError or OSError if it is invalid."""
    if authority.startswith("["):
        address = str(ipaddress.IPv6Address(authority[1:].partition("]")[0].replace("%25", "%")))
        if not _IPV6.fullmatch(address):
            raise ValueError
        return address
    host = unquote(authority.partition(":")[0], errors="strict")
    if not host.isascii():
        import idna  # Python's own codec has the rules of 2003, by which "faß.de" is another host: "fass.de"

        labels = idna.uts46_remap(host, std3_rules=False).split(".")
        host = ".".join(label if label.isascii() else f"xn--{label.encode('punycode').decode()}" for label in labels)
    if not _NAME.fullmatch(host := host.lower()):
        raise ValueError
    if _ENDS_IN_NUMBER.search(host):  # such as 127.1
        return socket.inet_ntoa(socket.inet_aton(host.removesuffix(".")))
    return host


def parse_headers(headers: object) -> list[tuple[str, str]]:
    if headers is None:
        return []
    if isinstance(headers, (str, bytes)) or not isinstance(headers, Iterable):
        raise TypeError(f"headers must be a dict or pairs, not {type(headers).__name__}")
    pairs = []
    for pair in headers.items() if isinstance(headers, Mapping) else headers:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError("headers must be a dict or (name, value) pairs")
        name, value = pair
        if not isinstance(name, str) or not TOKEN.fullmatch(name):
            raise ValueError("a name in headers is empty, or has a space, colon, CR, LF or the like")
        if not isinstance(value, str):
            raise TypeError(f"the header {name} must be a str, not {type(value).__name__}")
        if _CONTROL.search(value):
            raise ValueError(f"the header {name} must not contain CR, LF or other control characters")
        if name.lower() in _OWN_HEADERS or name.lower().startswith("sec-websocket-"):
            raise ValueError(f"the header {name} belongs to the handshake: see subprotocols= and compression=")
        pairs.append((checks.plain(name), checks.plain(value)))
    return pairs


def parse_proxy(url: object, argument: str = "proxy") -> Address:
    if isinstance(url, str) and "://" not in url:
        url = "http://" + url
    return parse_url(url, argument, ("http",))


def environment_proxy(target: Address) -> Address | None:
    """The proxy that the environment names for the target. Loopback addresses are always reached directly."""
    if _is_loopback(target.host) or urllib.request.proxy_bypass(target.authority):
        return None
    proxies = urllib.request.getproxies()
    for scheme in (target.scheme, "https" if target.scheme == "wss" else "http", "all"):
        if scheme in proxies:
            return parse_proxy(proxies[scheme], f"the environment's {scheme}_proxy")
    return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return _is_localhost(host)


def _is_localhost(host: str) -> bool:
    return host.removesuffix(".").rpartition(".")[2] == "localhost"
