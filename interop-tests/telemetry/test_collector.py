"""OTLP, as the collector `rotel` receives it and passes it on."""

import gzip
import hashlib
import os
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from types import SimpleNamespace

import pytest
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status, TracesData
from watched import soon, unused_address, watched

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PARTS = ["envelope", "journal intent", "driver", "readback", "journal receipt"]
QUICKLY = {
    "OTEL_BSP_SCHEDULE_DELAY": "100",
    "OTEL_BLRP_SCHEDULE_DELAY": "100",
    "OTEL_METRIC_EXPORT_INTERVAL": "500",
}
SIGNALS = {
    "/v1/traces": (TracesData, "spans", "spans"),
    "/v1/metrics": (MetricsData, "metrics", "metrics"),
    "/v1/logs": (LogsData, "logs", "log_records"),
}


def attributes(item):
    return {pair.key: pair.value.string_value for pair in item.attributes}


class Store(BaseHTTPRequestHandler):
    """Keeps each item that the collector sends, beside the attributes of its resource."""

    def do_POST(self):
        body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
        message, signal, items = SIGNALS[self.path]
        for group in getattr(message.FromString(body), f"resource_{signal}"):
            for scope in getattr(group, f"scope_{signal}"):
                origin = attributes(group.resource)
                self.server.kept[signal] += [(origin, it) for it in getattr(scope, items)]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(start):
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as store:
        store.kept = {"spans": [], "metrics": [], "logs": []}
        threading.Thread(target=store.serve_forever, daemon=True).start()
        grpc, http = unused_address(), unused_address()
        options = (
            f"start --otlp-grpc-endpoint {grpc} --otlp-http-endpoint {http} --batch-timeout 50ms "
            f"--otlp-exporter-protocol http --otlp-exporter-endpoint "
            f"http://127.0.0.1:{store.server_port}"
        )
        start("rotel", files("rotel") / "rotel-agent", *options.split())
        for address in grpc, http:
            soon(lambda at=address: socket.create_connection(at.split(":")).close() is None)
        yield SimpleNamespace(urls={"grpc": grpc, "http/protobuf": http}, **store.kept)
        store.shutdown()


def sending_to(collector, protocol):
    return QUICKLY | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{collector.urls[protocol]}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
    }


def trace(collector, trace_id, count):
    """Its spans by name, once there are `count`, each with the name of its process."""

    def spans():
        own = [it for it in collector.spans if it[1].trace_id.hex() == trace_id]
        assert len(own) == count, [span.name for _, span in own]
        return {span.name: (origin["service.instance.id"], span) for origin, span in own}

    return soon(spans)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_one_trace_runs_from_the_caller_to_the_driver(collector, protocol, tmp_path):
    variables = sending_to(collector, protocol) | {"OTEL_RESOURCE_ATTRIBUTES": "site=north"}
    with watched(tmp_path / "lab", **variables) as lab:
        receipt = lab.set_voltage(1, headers={"traceparent": f"00-{TRACE}-{CALLER}-01"})
        assert receipt["status"] == "completed"
        assert receipt["x-vendor"]["fabric"]["trace_id"] == TRACE

        spans = trace(collector, TRACE, 2 + len(PARTS))
        (member, call), (bench, command) = spans["mhs.resource.write"], spans["command"]
        assert (member, call.parent_span_id.hex()) == ("c1", CALLER)
        assert (bench, command.parent_span_id) == ("b1", call.span_id)
        assert call.kind == Span.SPAN_KIND_SERVER
        assert attributes(command)["labfabric.receipt.id"] == receipt["receipt_id"]
        parts = [spans[name][1] for name in PARTS]
        assert {part.parent_span_id for part in parts} == {command.span_id}
        times = [at for it in parts for at in (it.start_time_unix_nano, it.end_time_unix_nano)]
        assert times == sorted(times)

        def sent(items, has):
            return {origin["service.instance.id"]: origin for origin, it in items if has(it)}

        counted = soon(lambda: sent(collector.metrics, lambda it: it.name == "labfabric.commands"))
        expected = {"service.name": "labfabric-node", "service.namespace": "demo", "site": "north"}
        assert counted["b1"].items() >= expected.items()
        soon(lambda: "c1" in sent(collector.metrics, lambda it: it.name == "labfabric.raft.role"))
        soon(lambda: len(sent(collector.logs, lambda it: "started" in it.body.string_value)) == 2)


def test_each_way_of_naming_a_trace_leads_from_the_receipt_to_its_spans(collector, tmp_path):
    with watched(tmp_path / "lab", **sending_to(collector, "grpc")) as lab:
        hashed, other = hashlib.sha256(b"run 7").hexdigest()[:32], "a" * 32
        for label, expected in [
            (TRACE, TRACE),
            ("run 7", hashed),
            (f"00-{other}-{CALLER}-01", other),
            (None, None),
        ]:
            origin = lab.set_voltage(99, trace_id=label)["x-vendor"]["fabric"]
            found = origin.get("w3c_trace_id", origin["trace_id"])
            assert (origin["trace_id"], found) == (label or found, expected or found)
            spans = trace(collector, found, 4)
            assert spans.keys() == {"mhs.resource.write", "command", "envelope", "journal receipt"}
            command = spans["command"][1]
            assert command.status.code == Status.STATUS_CODE_ERROR
            assert attributes(command)["error.type"] == "MHS.SAFETY.ENVELOPE_VIOLATION"

        arguments = {"device_id": "mhs://demo/b1/register", "patch": {"value": 1}}
        call = {"name": "mhs__write", "arguments": arguments}
        call["_meta"] = {"traceparent": f"00-{'b' * 32}-{CALLER}-01"}
        answer = lab.post("/mcp", "tools/call", call, Accept="application/json, text/event-stream")
        assert not answer["result"].get("isError"), answer
        soon(lambda: any(it.trace_id.hex() == "b" * 32 for _, it in collector.spans))


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_that_never_answers_holds_up_no_command(protocol, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        variables = QUICKLY | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600000",
            "OTEL_BSP_MAX_QUEUE_SIZE": "16",
        }
        with watched(tmp_path / "lab", **variables) as lab:
            for value in range(50):
                write = {"resource_id": "main", "patch": {"value": value}}
                receipt = lab.act("mhs.resource.write", "b1/register", **write)
                assert receipt["status"] == "completed"
    assert "SpanDroppingStarted" in (tmp_path / "lab/b1/log").read_text()


def test_a_protocol_that_is_not_offered_is_named(tmp_path):
    variables = {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "smoke"}
    argv = [os.environ["LABFABRIC"], "up", "--dir", tmp_path / "lab", "--port", "0"]
    ended = subprocess.run(
        argv, env=os.environ | variables, capture_output=True, text=True, timeout=120, check=False
    )
    assert ended.returncode == 1
    assert 'OTEL_EXPORTER_OTLP_PROTOCOL is "smoke"' in ended.stderr
