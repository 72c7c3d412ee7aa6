"""A folder served on loopback as S3 and as plain HTTP, with a delay before each answer.

moto spends milliseconds of the same cores on a request, which would be timed instead of the client.
This speaks only as much S3 as reading and writing objects takes, and checks no signature.
"""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote
from xml.sax.saxutils import escape

from aiohttp import web

DELAY_SECONDS = 0.04
_KEYS_A_PAGE = 1000


@contextmanager
def slow_bucket(folder: Path) -> Iterator[str]:
    """Serve each folder in `folder` as a bucket, point S3's clients there, and yield the URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        os.environ.update(
            AWS_ENDPOINT_URL=url,
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_REGION="us-east-1",
            AWS_ALLOW_HTTP="true",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        )
        command = [sys.executable, __file__, str(folder), str(descriptor)]
        with subprocess.Popen(command, pass_fds=[descriptor]) as server:
            try:
                yield url
            finally:
                server.kill()


def _xml(tag: str, body: str = "", status: int = 200) -> web.Response:
    return web.Response(text=f"<{tag}>{body}</{tag}>", status=status, content_type="text/xml")


def _tag(path: Path) -> str:
    """As `FileResponse` gives it."""
    status = path.stat()
    return f'<ETag>"{status.st_mtime_ns:x}-{status.st_size:x}"</ETag>'


def _listing(bucket: Path, query: dict[str, str]) -> web.Response:
    prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
    found = {}
    for folder, _, names in os.walk(bucket / prefix.rpartition("/")[0]):
        for key in (f"{folder}/{name}"[len(str(bucket)) + 1 :].lstrip("/") for name in names):
            if key.startswith(prefix):
                own, slash, _ = key[len(prefix) :].partition(query.get("delimiter") or "\0")
                found[prefix + own + slash] = bool(slash)
    keys, items = sorted(key for key in found if key > after), []
    page = keys[: int(query.get("max-keys", _KEYS_A_PAGE))]
    for key in page:
        if found[key]:
            items.append(f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>")
            continue
        status = (bucket / key).stat()
        time = datetime.fromtimestamp(-int(-status.st_mtime // 1), UTC)
        items.append(
            f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size>{_tag(bucket / key)}"
            f"<LastModified>{time:%Y-%m-%dT%H:%M:%S}.000Z</LastModified></Contents>"
        )
    if is_cut := len(page) < len(keys):
        items.append(f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>")
    counts = f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(is_cut).lower()}</IsTruncated>"
    return _xml("ListBucketResult", counts + "".join(items))


async def _change(root: Path, path: Path, request: web.Request) -> web.Response:
    """Write or delete objects."""
    query, body = request.query, await request.read()
    parts = root / ".uploads" / query.get("uploadId", "")
    if "uploads" in query:
        return _xml("InitiateMultipartUploadResult", f"<UploadId>{uuid.uuid4().hex}</UploadId>")
    if request.method == "DELETE" or "delete" in query:
        keys = (each.partition("<")[0] for each in body.decode().split("<Key>")[1:])
        for each in [path / key for key in keys] or [path]:
            each.unlink(missing_ok=True)
        return _xml("DeleteResult")
    if source := request.headers.get("x-amz-copy-source"):
        body = (root / unquote(source).lstrip("/")).read_bytes()
    elif "partNumber" in query:
        path = parts / query["partNumber"].zfill(5)
    elif "uploadId" in query:
        body = b"".join(each.read_bytes() for each in sorted(parts.iterdir()))
        shutil.rmtree(parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(body)
    if source or request.method == "POST":
        return _xml("CopyObjectResult" if source else "CompleteMultipartUploadResult", _tag(path))
    return web.Response(headers={"ETag": _tag(path)[6:-7]})


def _serve(root: Path, descriptor: int) -> None:
    counts = Counter[str]()

    async def answer(request: web.Request) -> web.StreamResponse:
        bucket, _, key = request.path[1:].partition("/")
        if bucket == "requests":  # since it was last asked
            response = web.json_response(counts)
            counts.clear()
            return response
        counts[request.method if key or request.method != "GET" else "LIST"] += 1
        await asyncio.sleep(DELAY_SECONDS)
        path = root / bucket / key
        if request.method not in ("GET", "HEAD"):
            return await _change(root, path, request)
        if not key:
            return _listing(path, dict(request.query))
        if not path.is_file():
            return _xml("Error", "<Code>NoSuchKey</Code>", 404)
        return web.FileResponse(path)

    application = web.Application(client_max_size=1 << 30)
    application.router.add_route("*", "/{path:.*}", answer)
    web.run_app(application, sock=socket.socket(fileno=descriptor), print=None, access_log=None)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
