"""HTTP servers on loopback."""

import base64
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def send_reply(self, status, content=b"", headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Ignore the disconnects that tests cause."""


@contextmanager
def serve_on_loopback(handler):
    server = Server(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class EndpointServer:
    """Serves a pipeline as an Inference Endpoint does, unless `intercept` returns True."""

    def __init__(self, pipeline, intercept=lambda handler, index: False):
        self.pipeline, self.intercept = pipeline, intercept
        self.requests = []
        self.reply_count = self.active_count = self.max_active_count = 0
        self.lock, self.model_lock = threading.Lock(), threading.Lock()

    def serve_requests(self):
        endpoint = self

        class PipelineHandler(Handler):
            def do_POST(self):
                endpoint.handle_request(self)

        return serve_on_loopback(PipelineHandler)

    def handle_request(self, handler):
        request = json.loads(handler.read_body())
        with self.lock:
            index = len(self.requests)
            self.requests.append((dict(handler.headers), request))
            self.active_count += 1
            self.max_active_count = max(self.max_active_count, self.active_count)
        try:
            if self.intercept(handler, index):
                return
            image = Image.open(io.BytesIO(base64.b64decode(request["inputs"])))
            with self.model_lock:
                reply = self.pipeline(image, **request.get("parameters") or {})
                self.reply_count += 1
        finally:
            with self.lock:
                self.active_count -= 1
        handler.send_reply(200, reply)
