"""An HTTP server that plays one member, for faults that a real one cannot be made to have."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = "drop"
HANG = "hang"


def result(**members):
    return 200, json.dumps({"jsonrpc": "2.0", "id": 1, "result": members}).encode()


def refusal(code):
    error = {"code": -32000, "message": "no", "data": {"mhs_code": code, "remediation": "Wait."}}
    return 200, json.dumps({"jsonrpc": "2.0", "id": 1, "error": error}).encode()


class StandIn(ThreadingHTTPServer):
    """`answer` is DROP, HANG, a status and a body, or a function from a request to one of those."""

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.answer = answer
        self.requests = []
        self.ending = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def end(self):
        self.ending.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(body) if body else self.path
        self.server.requests.append(request)
        answer = self.server.answer
        answer = answer(request) if callable(answer) else answer
        if answer == HANG:
            self.server.ending.wait()
        if answer in (DROP, HANG):
            self.close_connection = True
            return
        status, body = answer
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass
