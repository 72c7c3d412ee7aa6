"""Real servers on loopback, which the tests start and end themselves."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import distributed
import pytest

from tests.helpers import contents

HOST = "127.0.0.1"


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def running(*command, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(word) for word in command], **quiet | options) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_admits_no_stranger():
    """Of a cluster that this process has started: every node needs its keys, and shows nothing."""
    (scheduler,) = (each for each in distributed.Scheduler._instances if each.workers)
    workers = list(scheduler.workers.values())
    nodes = [scheduler.address, *(w.address for w in workers), *(w.nanny for w in workers)]
    own, others = scheduler.security, distributed.Security.temporary()
    # This one trusts the cluster, so it is the cluster that turns it away.
    others.tls_ca_file = own.tls_ca_file

    async def identity(address, security):
        arguments = security.get_connection_args("client")
        async with distributed.rpc(address, connection_args=arguments, timeout=1) as node:
            return (await node.identity())["type"]

    for address in nodes:
        assert address.startswith(f"tls://{HOST}:")
        assert asyncio.run(identity(address, own)) in ("Scheduler", "Worker", "Nanny")
        plain = address.replace("tls", "tcp"), distributed.Security(require_encryption=False)
        for stranger in ((address, others), plain):
            with pytest.raises(OSError, match="before comm was established"):
                asyncio.run(identity(*stranger))

    def status(port, page):
        with closing(HTTPConnection(HOST, port)) as connection:
            connection.request("GET", page)
            return connection.getresponse().status

    pages = "/status", "/info/main/workers.html", "/info/main/logs.html", "/json/identity.json"
    for port in (scheduler.http_server.port, *(w.services["dashboard"] for w in workers)):
        assert [status(port, page) for page in ("/health", *pages)] == [200, 404, 404, 404, 404]


class DaskProcesses(ExitStack):
    """A `dask scheduler` and its `dask worker`s."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.file, self.workers = folder, folder / "scheduler.json", []
        port = free_port()
        self.address = f"tcp://{HOST}:{port}"
        self.scheduler = self._start("scheduler", "--port", port, "--scheduler-file", self.file)
        wait_until(lambda: is_listening(port))
        self.client = self.enter_context(distributed.Client(self.address, set_as_default=False))

    def add_worker(self, *flags, **environment):
        count = len(self.client.nthreads())
        arguments = self.address, "--no-nanny", "--nthreads", 1, *flags
        self.workers.append(self._start("worker", *arguments, **environment))
        wait_until(lambda: len(self.client.nthreads()) > count)
        return self.workers[-1]

    def _start(self, kind, *arguments, **environment):
        loopback = "--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"
        command = sys.executable, "-m", "dask", kind, *arguments, *loopback
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.folder)} | environment
        return self.enter_context(running(*command, env=environment, cwd=self.folder))


@contextmanager
def s3_server(folder):
    """Yields its port. moto's, or SeaweedFS if STREAMPCA_TEST_WEED names its program."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", port]
    if weed := os.environ.get("STREAMPCA_TEST_WEED"):
        command = [weed, "server", "-s3", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}"]
        command += ["-master.telemetry=false", "-master.peers=none", "-volume.max=200"]
        command += ["-master.volumeSizeLimitMB=64", f"-s3.port={port}", "-s3.port.iceberg=0"]
        parts = ("master.port", "volume.port", "filer.port")
        command += [f"-{part}={free_port()}" for part in parts]
        command += [f"-{part}.grpc={free_port()}" for part in (*parts, "s3.port")]
    with running(*command, cwd=folder):
        wait_until(lambda: is_listening(port))
        yield port


@contextmanager
def web_server(answer, admits=lambda request: True):
    """Serve the body that `answer` gives for each path. Of a long one, only headers ever come."""

    class Handler(BaseHTTPRequestHandler):
        def parse_request(self):
            if (is_sound := super().parse_request()) and not admits(self):
                return self.send_error(403)
            return is_sound

        def do_HEAD(self, status=200, length=None):
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(answer(self.path))))
            self.send_header("Content-Type", "application/octet-stream")
            self.end_headers()

        def do_GET(self):
            if len(body := answer(self.path)) >= 1e6:
                return self.do_HEAD()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.do_HEAD(206, len(part := body[first : last + 1]))
            return self.wfile.write(part)

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://{HOST}:{server.server_port}"
        finally:
            server.shutdown()


class Relay(ThreadingHTTPServer):
    """Stands before an S3 server, to watch its requests and to fail some.

    `verdict(method, path)` may return a status to answer with instead, perhaps with S3's code.
    """

    daemon_threads = True
    request_queue_size = 128
    dropped_headers = ()

    def __init__(self, port):
        super().__init__((HOST, 0), _RelayHandler)
        self.target, self.verdict = port, lambda method, path: None
        self.requests, self.in_flight, self.most_in_flight = [], set(), 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _RelayHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        relay, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        relay.requests.append((self.command, self.path))
        relay.in_flight.add(self)
        relay.most_in_flight = max(relay.most_in_flight, len(relay.in_flight))
        if status := relay.verdict(self.command, self.path):
            codes = {403: "AccessDenied", 404: "NoSuchBucket", 500: "InternalError"}
            status, code = (status, codes[status]) if isinstance(status, int) else status
            # As real servers do, it repeats the request's credentials in its message.
            message = f"<Message>{self.headers['Authorization']}</Message>"
            text = f"<Error><Code>{code}</Code>{message}</Error>"
            answer, headers = text.encode(), [("Content-Length", len(text))]
        else:
            with closing(HTTPConnection(HOST, relay.target)) as upstream:
                dropped = {"Expect", *relay.dropped_headers}
                sent = {key: value for key, value in self.headers.items() if key not in dropped}
                upstream.request(self.command, self.path, body, sent)
                response = upstream.getresponse()
                status, answer, headers = response.status, response.read(), response.getheaders()
            if response.chunked:
                headers = [pair for pair in headers if pair[0] != "Transfer-Encoding"]
                headers.append(("Content-Length", len(answer)))
        relay.in_flight.remove(self)
        self.send_response_only(status)
        for key, value in headers:
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Bucket:
    """Set up and read with boto3, straight at the server. streampca goes through the relay."""

    def __init__(self, port, relay):
        self.name, self.relay = f"test-{uuid.uuid4().hex[:12]}", relay
        self._client = boto3.client("s3", endpoint_url=f"http://{HOST}:{port}")
        self._client.create_bucket(Bucket=self.name)

    def __str__(self):
        return f"s3://{self.name}"

    def put(self, name):
        files = contents(name) if Path(name).is_dir() else {"": Path(name).read_bytes()}
        for key, data in files.items():
            if data is not None:
                key = f"{name}/{key}".rstrip("/")
                self._client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self}/{name}"

    def contents(self, prefix):
        listing = self._client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/")
        keys = [entry["Key"] for entry in listing.get("Contents", []) if entry["Key"][-1] != "/"]
        objects = {key: self._client.get_object(Bucket=self.name, Key=key) for key in keys}
        return {
            key.removeprefix(f"{prefix}/"): found["Body"].read() for key, found in objects.items()
        }

    def download(self, prefix):
        shutil.rmtree(prefix, ignore_errors=True)
        for key, data in self.contents(prefix).items():
            Path(prefix, key).parent.mkdir(parents=True, exist_ok=True)
            Path(prefix, key).write_bytes(data)
