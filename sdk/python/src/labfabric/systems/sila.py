"""SiLA 2, through the `sila2` package. A name is FEATURE/PROPERTY or FEATURE/COMMAND."""

# mypy: disable-error-code="import-not-found,import-untyped"
import datetime
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from sila2.client import SilaClient
from sila2.client.client_observable_command import ClientObservableCommand
from sila2.framework import CommandExecutionNotAccepted, SilaConnectionError
from sila2.framework.abc.sila_error import SilaError

from labfabric.adapter import Busy, Failed, NotFound, Offline, Silent
from labfabric.systems.relay import POLL_S, Call, serve

_ANY_SERVER_ANSWERS = "/sila2.org.silastandard.core.silaservice.v1.SiLAService/Get_ServerUUID"


class Sila:
    def __init__(self, address: str, call: Call) -> None:
        url = urlsplit(address)
        if url.scheme not in ("http", "https") or not url.port:
            raise Offline("write https://HOST:PORT, or http://HOST:PORT for a server without TLS")
        is_plain = url.scheme == "http"
        ca_file = None if is_plain else os.environ.get("LABFABRIC_CA_FILE")
        roots = Path(ca_file).read_bytes() if ca_file else None
        _greet(url.netloc, None if is_plain else grpc.ssl_channel_credentials(roots), call)
        host = url.netloc.rpartition(":")[0]
        self._client = SilaClient(host, url.port, root_certs=roots, insecure=is_plain)
        self._is_lost = False
        # gRPC would reconnect by itself, and the package has no other way to see that.
        self._client._channel.subscribe(self._note_state)

    def _note_state(self, state: grpc.ChannelConnectivity) -> None:
        self._is_lost |= state != grpc.ChannelConnectivity.READY

    def is_connected(self) -> bool:
        return not self._is_lost

    def close(self) -> None:
        self._is_lost = True
        self._client.close()

    def read(self, call: Call) -> object:
        member = self._find(call.name)
        with self._translated():
            return _plain(member() if callable(member) else member.get())

    def command(self, call: Call, *value: Any) -> object:
        command = self._find(call.name)
        if not callable(command):
            raise NotFound("it is a property, and in SiLA only a command changes anything")
        named = value[0] if value and isinstance(value[0], dict) else {}
        call.check_in_time()
        with self._translated():
            answer = command(**named) if named else command(*value)
            if isinstance(command, ClientObservableCommand):
                answer = self._follow(answer, call)
            return _plain(answer)

    def _follow(self, execution: Any, call: Call) -> object:
        call.has_started = True
        while not execution.done:
            if self._is_lost:
                raise Silent("the connection was lost")
            if (share := execution.progress) is not None:
                call.percent = 100 * share
            time.sleep(POLL_S)
        return execution.get_responses()

    def _find(self, name: str) -> Any:
        feature_name, _, member = name.partition("/")
        features = self._client._features
        if feature_name not in features:
            raise NotFound(f"the server's features are {', '.join(features)}")
        feature = features[feature_name]
        members = feature._client_properties | feature._client_commands
        if member not in members:
            raise NotFound(f"{feature_name} has {', '.join(members)}")
        return members[member]

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except SilaConnectionError as error:
            self._is_lost = True
            raise Silent(str(error)) from error
        except CommandExecutionNotAccepted as error:
            raise Busy(error.message) from error
        except SilaError as error:
            raise Failed(str(error)) from error
        except TypeError as error:
            # The package builds the request before it sends anything.
            raise Failed(f"the value does not fit the command's parameters: {error}") from error


def _greet(target: str, credentials: Any, call: Call) -> None:
    """The package's own calls have no timeout, so this one finds out whether anybody is there."""
    channel = (
        grpc.secure_channel(target, credentials) if credentials else grpc.insecure_channel(target)
    )
    with channel:
        try:
            channel.unary_unary(_ANY_SERVER_ANSWERS)(b"", timeout=call.timeout_s)
        except grpc.RpcError as error:
            # The details name the address, which a caller must not learn.
            print(error.details())
            raise Offline(f"gRPC says {error.code().name}; the log has more") from error


def _plain(value: Any) -> object:
    if hasattr(value, "_asdict"):
        return {name: _plain(it) for name, it in value._asdict().items()}
    if isinstance(value, list):
        return [_plain(it) for it in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value


if __name__ == "__main__":
    serve(Sila)
