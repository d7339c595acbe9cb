"""Stores on loopback: a real S3 server, and a web server whose faults a test chooses."""

import contextlib
import http.server
import logging
import re
import threading
import zlib

import fsspec
import pytest


@pytest.fixture(scope="module")
def options():
    """Every client gets these dummy credentials, and so asks no metadata service for any."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = pytest.importorskip("moto.server")
    (server := moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    given = {
        "key": "dummy",
        "secret": "very-secret",
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
    }
    with pytest.MonkeyPatch.context() as changes:
        changes.setenv("AWS_EC2_METADATA_DISABLED", "true")
        fsspec.filesystem("s3", **given).makedirs("bucket", exist_ok=True)
        yield given
    server.stop()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path))
        data = server.files.get(self.path)
        status = server.fault(self) or (404 if data is None else 200)
        headers = {"ETag": str(zlib.crc32(data or b""))}
        if status != 200:
            data = b""
        elif server.has_ranges and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        ):
            status, data = 206, data[int(asked[1]) : int(asked[2]) + 1]
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def web():
    """`fault` may wait, or return a status in the place of a file's."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.files, server.requests, server.has_ranges, server.fault = {}, [], True, lambda request: None
    server.host = f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
