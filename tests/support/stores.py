"""A local HTTP server that mocks S3, Google Cloud Storage and the Hugging Face hub. It serves a dict of files.

The bucket is named "bucket", and the hub's repositories belong to "team".
"""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlparse

COMMIT = "c" * 40
# The hub's API reports this as the latest commit of team/mirrored, but requests for its files get a 404.
UNSERVED_COMMIT = "d" * 40
FORBIDDEN = "forbidden"  # While the dict of files has this key, every request gets a 403.


class Reply(NamedTuple):
    content: bytes | dict | list = b""  # Anything but bytes is sent as JSON.
    status: int = 200
    headers: dict | None = None


NOT_FOUND = Reply(status=404)


class Handler(BaseHTTPRequestHandler):
    """Implements only the parts of each service's protocol that batchrun's client libraries need."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def respond(self):
        url = urlparse(self.path)
        self.files = self.server.files
        self.query = {name: values[0] for name, values in parse_qs(url.query, keep_blank_values=True).items()}
        self.body = self.read_body()
        self.send_reply(self.route(unquote(url.path)))

    do_GET = do_HEAD = do_PUT = do_POST = respond

    def route(self, path):
        if FORBIDDEN in self.files:
            return Reply(status=403)
        if path.startswith("/computeMetadata/"):
            return self.google_token()
        if "/storage/v1/" in path:
            return self.google(path)
        if "/team/" in path:
            return self.hub(path)
        return self.s3(path)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while True:
            chunk_size = int(self.rfile.readline(), 16)
            body += self.rfile.read(chunk_size)
            self.rfile.readline()  # The line break after the chunk.
            if chunk_size == 0:
                return body

    def send_reply(self, reply):
        """Send the reply, or the part of it that a Range header asks for."""
        content = reply.content if isinstance(reply.content, bytes) else json.dumps(reply.content).encode()
        status = reply.status
        headers = dict(reply.headers or {})
        # The header is like "bytes=10-19", or "bytes=10-" for the rest of the file.
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if status == 200 and byte_range:
            size = len(content)
            first = int(byte_range[1])
            last = int(byte_range[2] or size)
            content = content[first : last + 1]
            status = 206
            headers["Content-Range"] = f"bytes {first}-{first + len(content) - 1}/{size}"
        headers["Content-Length"] = len(content)
        headers["ETag"] = f'"{digest(content)}"'

        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def names_under(self, prefix):
        return [name for name in self.files if name.startswith(prefix)]

    def s3(self, path):
        key = path.removeprefix("/bucket").lstrip("/")
        if self.command == "POST":  # This starts or completes a multipart upload.
            tag = "InitiateMultipartUploadResult" if "uploads" in self.query else "CompleteMultipartUploadResult"
            return Reply(f"<{tag}><UploadId>1</UploadId></{tag}>".encode())
        if self.command == "PUT":
            self.files[key] = self.s3_upload()
            return Reply()
        if key:
            return Reply(self.files[key]) if key in self.files else NOT_FOUND
        # A request without a key lists the bucket.
        names = self.names_under(self.query.get("prefix", ""))
        items = "".join(f"<Contents><Key>{name}</Key><Size>{len(self.files[name])}</Size></Contents>" for name in names)
        return Reply(f"<ListBucketResult><KeyCount>{len(names)}</KeyCount>{items}</ListBucketResult>".encode())

    def s3_upload(self):
        """Return the uploaded bytes. AWS's clients may frame them as one chunk, after a line with its size."""
        if "aws-chunked" not in self.headers.get("Content-Encoding", ""):
            return self.body
        size_line, _, rest = self.body.partition(b"\r\n")
        hex_size = size_line.partition(b";")[0]
        return rest[: int(hex_size, 16)]

    def google_token(self):
        return Reply({"access_token": "mock", "expires_in": 999, "token_type": "Bearer", "email": "mock", "scopes": []})

    def google(self, path):
        if self.command == "POST":  # This starts an upload. The client then sends the data to the Location URL.
            name = self.query.get("name") or json.loads(self.body)["name"]
            return Reply({}, headers={"Location": f"http://{self.headers['Host']}/upload/storage/v1/b/bucket/o/{name}"})
        key = path.partition("/o/")[2]  # An object's path ends in /o/NAME. A path without that lists the bucket.
        if self.command == "PUT":
            self.files[key] = self.body
        if "/o/" not in path:
            names = self.names_under(self.query.get("prefix", ""))
            return Reply({"items": [self.google_object(name) for name in names]})
        if key not in self.files:
            return NOT_FOUND
        if self.query.get("alt") == "media":
            return Reply(self.files[key])
        return Reply(self.google_object(key))

    def google_object(self, name):
        size = str(len(self.files[name]))
        return {"name": name, "kind": "storage#object", "bucket": "bucket", "size": size, "generation": "1"}

    def hub(self, path):
        if UNSERVED_COMMIT in path:
            return NOT_FOUND
        download = re.search(r"/resolve/[^/]+/(.*)", path)  # /resolve/REVISION/FILE
        if download:
            return self.hub_download(name=download[1])
        tree = re.search(r"/tree/[^/]+/?(.*)", path)  # /tree/REVISION, and perhaps /FOLDER
        if tree:
            return self.hub_tree(folder=tree[1])
        if "/paths-info/" in path:
            return self.hub_paths_info()
        # Any other path asks for the repository's details. A mirror's API can report a commit whose files it lacks.
        reports_unserved_commit = "/team/mirrored" in path and COMMIT not in path
        return Reply({"id": "team/data", "sha": UNSERVED_COMMIT if reports_unserved_commit else COMMIT})

    def hub_download(self, name):
        if name not in self.files:
            return NOT_FOUND
        return Reply(self.files[name], headers={"X-Repo-Commit": COMMIT})

    def hub_tree(self, folder):
        if not folder and self.query["recursive"] == "false":
            top_names = {name.split("/")[0] for name in self.files}
            entries = [hub_folder(name) for name in top_names]
        else:
            prefix = f"{folder}/".lstrip("/")
            entries = [self.hub_file(name) for name in self.names_under(prefix)]
        if not entries:
            return Reply(status=404, headers={"X-Error-Code": "EntryNotFound"})
        return Reply(entries)

    def hub_paths_info(self):
        paths = parse_qs(self.body.decode())["paths"]
        files = [self.hub_file(path) for path in paths if path in self.files]
        folders = [hub_folder(path) for path in paths if self.names_under(f"{path}/")]
        return Reply(files + folders)

    def hub_file(self, name):
        return {"type": "file", "path": name, "size": len(self.files[name]), "oid": digest(self.files[name])}


def hub_folder(name):
    return {"type": "directory", "path": name, "oid": "0"}


def digest(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def stores(files):
    """Serve the files, and yield the environment that points every client at this server and at nothing else."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = files
        host = f"127.0.0.1:{server.server_port}"
        # A shutdown takes up to one poll interval.
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield {
                "AWS_ENDPOINT_URL": f"http://{host}",
                "AWS_ACCESS_KEY_ID": "mock",
                "AWS_SECRET_ACCESS_KEY": "mock",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{host}",
                "GCE_METADATA_ROOT": host,
                "HF_ENDPOINT": f"http://{host}",
                "HF_TOKEN": "mock",
                "HF_HUB_OFFLINE": "0",
                "NO_PROXY": "127.0.0.1",
            }
        finally:
            server.shutdown()
