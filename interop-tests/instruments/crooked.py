"""An endpoint that is broken on purpose: a proxy that misrepresents a sound one."""

import contextlib
import http.client
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def forgets_command_ids(request, pass_on):
    """It acts again on a command that it has seen."""
    answer = pass_on(request)
    if answer.get("result", {}).get("replayed"):
        request["params"]["command_id"] = "0" + secrets.token_hex(13).upper()[1:]
        return pass_on(request)
    return answer


def ignores_revisions(request, pass_on):
    request.get("params", {}).pop("expected_revision", None)
    return pass_on(request)


def ignores_limits(request, pass_on):
    answer = pass_on(request)
    receipt = answer.get("result", {})
    if (receipt.get("error") or {}).get("mhs_code") == "MHS.SAFETY.ENVELOPE_VIOLATION":
        receipt.update(status="completed", error=None)
    return answer


def never_latches(request, pass_on):
    answer = pass_on(request)
    if request.get("method") == "mhs.safety.estop":
        target = {key: request["params"].get(key) for key in ["session_id", "device_id"]}
        pass_on(request | {"method": "mhs.safety.reset", "params": target | {"deadline_ms": 9000}})
    return answer


def verifies_anything(request, pass_on):
    answer = pass_on(request)
    if request.get("method") == "mhs.evidence.verify":
        answer["result"].update(valid=True, errors=[])
    return answer


def hides_refusals(request, pass_on):
    answer = pass_on(request)
    if request.get("method") == "mhs.evidence.export" and "result" in answer:
        receipts = answer["result"]["receipts"]
        receipts[:] = [it for it in receipts if it["status"] != "rejected"]
    return answer


def loses_ids(request, pass_on):
    answer = pass_on(request)
    return answer | {"id": 1} if answer else answer


def claims_to_be_certified(request, pass_on):
    answer = json.dumps(pass_on(request))
    is_hello = request.get("method") == "mhs.hello"
    return json.loads(answer.replace("NOT_CERTIFIED", "CERTIFIED") if is_hello else answer)


class Handler(BaseHTTPRequestHandler):
    def exchange(self, body=None):
        upstream = http.client.HTTPConnection(self.server.upstream, timeout=60)
        names = ["Authorization", "Content-Type", "Accept", "Last-Event-ID"]
        headers = {name: self.headers[name] for name in names if name in self.headers}
        upstream.request(self.command, self.path, body, headers)
        return upstream.getresponse()

    def begin(self, response):
        self.send_response(response.status)
        self.send_header("Content-Type", response.getheader("Content-Type", "text/plain"))
        self.end_headers()

    def relay(self, body=None):
        with self.exchange(body) as response, contextlib.suppress(OSError):
            self.begin(response)
            while chunk := response.read1():
                self.wfile.write(chunk)

    def do_GET(self):
        self.relay()

    def do_POST(self):
        body, responses = self.rfile.read(int(self.headers["Content-Length"])), []

        def pass_on(request):
            responses.append(self.exchange(json.dumps(request)))
            return json.loads(responses[-1].read())

        request = None
        with contextlib.suppress(ValueError):
            request = json.loads(body)
        if not isinstance(request, dict) or "id" not in request:
            return self.relay(body)
        answer = self.server.fault(request, pass_on)
        self.begin(responses[0])
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def crooked(url, fault):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.upstream, server.fault = urlsplit(url).netloc, fault
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
