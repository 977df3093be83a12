"""As much of S3 as Arrow uses, on loopback, with faults on request."""

import io
import socket
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "bucket"
ERRORS = {403: "AccessDenied", 404: "NoSuchKey", 503: "SlowDown"}
RESET, LOST_ANSWER = "reset", "lost answer"


def unchunked(stream):
    chunks = []
    for size in iter(lambda: int(stream.readline().partition(b";")[0], 16), 0):
        chunks.append(stream.read(size))
        stream.readline()
    while stream.readline().strip():  # trailers
        pass
    return b"".join(chunks)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b""):
        if status in ERRORS:
            body = f"<Error><Code>{ERRORS[status]}</Code><Message>as asked</Message></Error>".encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def listing(self, prefix):
        entries = [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size></Contents>"
            for key, content in sorted(self.server.objects.items())
            if key.startswith(prefix)
        ]
        return f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(entries)}</ListBucketResult>".encode()

    def act(self, key, query, body):
        objects = self.server.objects
        if not key:
            return 200, self.listing(query.get("prefix", [""])[0])
        if self.command in ("GET", "HEAD"):
            return (200, objects[key]) if key in objects else (404, b"")
        if "uploads" in query:
            return 200, b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
        if self.command == "PUT":
            (self.server.parts if "uploadId" in query else objects)[key] = body
        elif self.command == "POST":
            objects[key] = self.server.parts[key]
            return 200, b"<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>"
        elif "uploadId" not in query:
            objects.pop(key, None)
        return 200, b""

    def body(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = unchunked(self.rfile)
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return unchunked(io.BytesIO(body)) if "aws-chunked" in self.headers.get("Content-Encoding", "") else body

    def serve(self):
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix(f"/{BUCKET}").removeprefix("/")
        body = self.body()
        self.server.requests.append((self.command, key))
        fault = self.server.fault(self.command, key)
        if fault in ERRORS:
            return self.reply(fault)
        if fault == RESET:
            return self.reset()
        answer = self.act(key, parse_qs(url.query, keep_blank_values=True), body)
        return self.reset() if fault == LOST_ANSWER else self.reply(*answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


class Server(ThreadingHTTPServer):
    """`fault` is asked about each request, and gives a status, RESET, LOST_ANSWER or None."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects = {}
        self.parts = {}
        self.requests = []
        self.heal()

    def heal(self):
        self.fault = lambda method, key: None

    def files(self):
        return {key: content for key, content in self.objects.items() if not key.endswith("/")}

    def environment(self):
        return {
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.server_port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
