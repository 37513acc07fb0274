"""Where the facility is and who is calling: from arguments, or else as the command line has it."""

import ipaddress
import json
import os
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias
from urllib.parse import urlsplit

from .errors import mistake

File: TypeAlias = str | os.PathLike[str]

DEFAULT_PORT = 7400
MAX_ENDPOINTS = 64
_MAX_TOKEN_FILE_BYTES = 65536


@dataclass(frozen=True)
class Address:
    """One member's HTTP base."""

    scheme: str
    host: str
    port: int
    prefix: str

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.prefix}"


@dataclass(frozen=True)
class Connection:
    """All that another process needs to call the same facility as the same principal."""

    urls: list[str]
    token: str | None = field(repr=False)
    ca_file: str | None


def connection(
    urls: Iterable[str | Iterable[str]], given: str | None, file: File | None, ca: File | None
) -> Connection:
    """What is neither given nor in the environment comes from `labfabric login`."""
    groups, secret, ca_path = list(urls), token(given, file), ca_file(ca)
    is_named = bool(groups or os.environ.get("MHS_ENDPOINTS", "").replace(",", "").strip())
    held = _remembered(is_needed=not is_named or secret is None)
    chosen = addresses(held.urls if held and not is_named else groups)
    # Its token and its CA go to no other address.
    if held and set(chosen) <= set(addresses(held.urls)):
        secret, ca_path = secret or held.token, ca_path or held.ca_file
    return Connection([str(address) for address in chosen], secret, ca_path)


def _remembered(*, is_needed: bool) -> Connection | None:
    home = os.environ.get("HOME")
    config = os.environ.get("XDG_CONFIG_HOME") or (home and os.path.join(home, ".config"))
    file = os.environ.get("LABFABRIC_LOGIN") or (config and f"{config}/labfabric/login.json")
    if not file:
        return None
    try:
        with open(file, "rb") as stream:
            held = json.loads(stream.read(_MAX_TOKEN_FILE_BYTES))
        urls, secret, ca = held["endpoints"], held["token"], held["ca_file"]
        texts = [*urls, secret, ca or ""]
        if held["version"] == 1 and urls and all(isinstance(it, str) for it in texts):
            return Connection(list(urls), secret, ca)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError):
        pass
    if is_needed:
        remediation = "Run `labfabric login -e URL` again, or delete the file."
        raise mistake(f"{file} is not as `labfabric login` wrote it", remediation)
    return None


def addresses(given: Iterable[str | Iterable[str]]) -> list[Address]:
    """Those given, else those of `MHS_ENDPOINTS`, else the default one."""
    groups = list(given)
    if groups:
        lists = [[group] if isinstance(group, str) else group for group in groups]
        urls = [url.strip() for texts in lists for text in texts for url in text.split(",")]
    else:
        listed = [url.strip() for url in os.environ.get("MHS_ENDPOINTS", "").split(",")]
        listed = [url for url in listed if url] or [f"http://127.0.0.1:{DEFAULT_PORT}"]
        # The variable may also list commands, for other clients.
        urls = [url for url in listed if not url.startswith("stdio:")] or listed
    if not 1 <= len(urls) <= MAX_ENDPOINTS:
        raise mistake(f"a client needs from 1 to {MAX_ENDPOINTS} addresses, not {len(urls)}")
    return [_address(url) for url in urls]


def _address(url: str) -> Address:
    try:
        return _parse(url)
    except ValueError as error:
        # What stands before an `@` may be a password, and so may a query.
        shown = url.rpartition("@")[2].partition("?")[0][:120]
        remediation = "Write an address like http://127.0.0.1:7400 or https://c1.lab.example:7400."
        raise mistake(f"the address {shown!r} is unusable: {error}", remediation) from None


def _parse(url: str) -> Address:
    if any(mark in url for mark in "@?#"):
        raise ValueError("it may have no user name, query or fragment")
    if not re.fullmatch(r"[!-~]*", url):
        raise ValueError("it may hold only ASCII, with no spaces")
    parts = urlsplit(url)
    default_port = {"http": 80, "https": 443, "mhs": DEFAULT_PORT}.get(parts.scheme)
    if default_port is None or not parts.hostname:
        raise ValueError("it does not start with http://, https:// or mhs:// and a host")
    parts.hostname.encode("idna")
    scheme = "https" if parts.scheme == "https" else "http"
    prefix = "" if parts.scheme == "mhs" else parts.path.rstrip("/").removesuffix("/mhs/v1/rpc")
    return Address(
        scheme, parts.hostname, default_port if parts.port is None else parts.port, prefix
    )


def token(given: str | None, file: File | None) -> str | None:
    """The one given, or the file's; else that of `MHS_TOKEN`, or of `MHS_TOKEN_FILE`."""
    if given is not None and file is not None:
        raise mistake("both a token and a token_file were given", "Give one of them.")
    if given is None and file is None:
        given = os.environ.get("MHS_TOKEN") or None
        file = None if given else os.environ.get("MHS_TOKEN_FILE") or None
    if file is not None:
        try:
            with open(file, "rb") as stream:
                given = stream.read(_MAX_TOKEN_FILE_BYTES).decode("utf-8-sig", "replace")
        except OSError as error:
            raise mistake(f"cannot read the token file {file}: {error.strerror}") from None
    if given is not None and not re.fullmatch(r"[!-~]+", given := given.strip()):
        subject = "the token" if file is None else f"the token in {file}"
        raise mistake(f"{subject} is not one word of ASCII", "Give it alone, as it was issued.")
    return given


def ca_file(given: File | None) -> str | None:
    """The one given, or that of `MHS_CA_FILE`, by a path that holds in any working folder."""
    file = given or os.environ.get("MHS_CA_FILE")
    return os.path.abspath(file) if file else None


def tls(ca_file: str | None) -> ssl.SSLContext:
    """Trusts that CA alone; with none, the system's."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        remediation = "Name the PEM certificate of the CA that issued the API's certificate."
        raise mistake(f"cannot use the CA file {ca_file}: {error.strerror}", remediation) from None
