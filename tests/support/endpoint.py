"""An HTTP server on loopback that records what is posted to it."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Endpoint:
    """`answer(body)` returns the reply's JSON value, or (status, value, headers)."""

    def __init__(self, answer=None):
        self.answer = answer
        self.posts = []
        endpoint = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                endpoint.posts.append(
                    SimpleNamespace(
                        path=self.path, headers=self.headers, body=body, time=time.monotonic()
                    )
                )
                reply = endpoint.answer(body)
                status, value, headers = reply if isinstance(reply, tuple) else (200, reply, {})
                data = value if isinstance(value, bytes) else json.dumps(value).encode()
                self.send_response(status)
                for name, text in (headers | {"Content-Length": str(len(data))}).items():
                    self.send_header(name, text)
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
