"""A mock UM-Bridge server of the model h(x) = x, which runs in a thread and whose delays a test controls."""

import json
import threading
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SHUTDOWN_POLL_SECONDS = 0.01


@contextmanager
def serve_model(before_response=lambda endpoint, request: None, size=1):
    """Yield the loopback URL of a server whose input and output have `size` elements.

    The server calls `before_response` for each POST request. If `config` has a true `fail`, it responds to an
    evaluation with an error that quotes the request.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json(HTTPStatus.OK, {"protocolVersion": 1.0, "models": ["forward"]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            endpoint = self.path.rpartition("/")[2]
            before_response(endpoint, request)
            if endpoint != "Evaluate":
                metadata = {"inputSizes": [size], "outputSizes": [size], "support": {"Evaluate": True}}
                self.send_json(HTTPStatus.OK, metadata)
            elif request.get("config", {}).get("fail"):
                error = {"message": f"{self.path} cannot use {request}"}
                self.send_json(HTTPStatus.INTERNAL_SERVER_ERROR, {"error": error})
            else:
                self.send_json(HTTPStatus.OK, {"output": request["input"]})

        def send_json(self, status, body):
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(SHUTDOWN_POLL_SECONDS,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
