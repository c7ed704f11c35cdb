"""One server on loopback that plays S3, Google Cloud Storage and the Hugging Face hub, over a dict of files."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

COMMIT, UNSERVED_COMMIT = "c" * 40, "d" * 40
FORBIDDEN = "forbidden"  # While a file has this name, every request gets a 403.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def respond(self):
        url, self.files = urlparse(self.path), self.server.files
        self.query, self.body = {x: y[0] for x, y in parse_qs(url.query, True).items()}, self.read_body()
        path = unquote(url.path)
        store = self.google if "/storage/v1/" in path else self.hub if "/team/" in path else self.s3
        store = self.token if path.startswith("/computeMetadata/") else store
        content, status, headers = (b"", 403, {}) if FORBIDDEN in self.files else store(path) or (b"", 404, {})
        content = content if type(content) is bytes else json.dumps(content).encode()
        if status == 200 and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, size = int(wanted[1]), len(content)
            content, status = content[start : int(wanted[2] or size) + 1], 206
            headers = headers | {"Content-Range": f"bytes {start}-{start + len(content) - 1}/{size}"}
        self.send_response(status)
        for name, value in ({"Content-Length": len(content), "ETag": f'"{digest(content)}"'} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_POST = respond

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def token(self, path):
        facts = {"access_token": "mock", "expires_in": 999, "token_type": "Bearer", "email": "mock", "scopes": []}
        return facts, 200, {}

    def s3(self, path):
        key = path.removeprefix("/bucket").lstrip("/")
        if self.command == "POST":
            tag = "InitiateMultipartUploadResult" if "uploads" in self.query else "CompleteMultipartUploadResult"
            return f"<{tag}><UploadId>1</UploadId></{tag}>".encode(), 200, {}
        if self.command == "PUT":
            size, _, rest = self.body.partition(b"\r\n")
            is_framed = "aws-chunked" in self.headers.get("Content-Encoding", "")
            self.files[key] = rest[: int(size.partition(b";")[0], 16)] if is_framed else self.body
            return b"", 200, {}
        if key:
            return (self.files[key], 200, {}) if key in self.files else None
        found = [x for x in self.files if x.startswith(self.query.get("prefix", ""))]
        items = "".join(f"<Contents><Key>{x}</Key><Size>{len(self.files[x])}</Size></Contents>" for x in found)
        return f"<ListBucketResult><KeyCount>{len(found)}</KeyCount>{items}</ListBucketResult>".encode(), 200, {}

    def google(self, path):
        def described(name):
            return {
                "name": name,
                "kind": "storage#object",
                "bucket": "bucket",
                "size": str(len(self.files[name])),
                "generation": "1",
            }

        _, is_object, key = path.partition("/o/")
        if self.command == "POST":
            name = self.query.get("name") or json.loads(self.body)["name"]
            return {}, 200, {"Location": f"http://{self.headers['Host']}/upload/storage/v1/b/bucket/o/{name}"}
        if self.command == "PUT":
            self.files[key] = self.body
        if is_object and key in self.files:
            return self.files[key] if self.query.get("alt") == "media" else described(key), 200, {}
        if is_object:
            return None
        return {"items": [described(x) for x in self.files if x.startswith(self.query.get("prefix", ""))]}, 200, {}

    def hub(self, path):
        def described(name):
            return {"type": "file", "path": name, "size": len(self.files[name]), "oid": digest(self.files[name])}

        if UNSERVED_COMMIT in path:
            return None
        if found := re.search(r"/resolve/[^/]+/(.*)", path):
            return found[1] in self.files and (self.files[found[1]], 200, {"X-Repo-Commit": COMMIT})
        if found := re.search(r"/tree/[^/]+/?(.*)", path):
            below = [described(x) for x in self.files if x.startswith(f"{found[1]}/".lstrip("/"))]
            if not found[1] and self.query["recursive"] == "false":
                below = [{"type": "directory", "path": x, "oid": "0"} for x in {x.split("/")[0] for x in self.files}]
            return (below, 200, {}) if below else (b"", 404, {"X-Error-Code": "EntryNotFound"})
        if "/paths-info/" in path:
            asked = parse_qs(self.body.decode())["paths"]
            folders = [
                {"type": "directory", "path": x, "oid": "0"}
                for x in asked
                if any(y.startswith(f"{x}/") for y in self.files)
            ]
            return [described(x) for x in asked if x in self.files] + folders, 200, {}
        is_ahead = "/team/mirrored" in path and COMMIT not in path  # As a mirror's API can be, of its files.
        return {"id": "team/data", "sha": UNSERVED_COMMIT if is_ahead else COMMIT}, 200, {}


def digest(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def stores(files):
    """Yields the environment that points every client at it, and at nothing else."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, address = files, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                **dict.fromkeys(("AWS_ENDPOINT_URL", "CLOUD_STORAGE_EMULATOR_ENDPOINT", "HF_ENDPOINT"), address),
                **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"), "mock"),
                **{"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"},
                **{"GCE_METADATA_ROOT": address.removeprefix("http://"), "HF_HUB_OFFLINE": "0"},
            }
        finally:
            server.shutdown()
