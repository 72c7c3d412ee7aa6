import os
import signal

import hdf5plugin  # noqa: F401 (before netCDF4, whose copies of the filters h5py cannot write with)
import pytest
from hypothesis import HealthCheck, settings

from streampca.core.kernels.compiled import kernel_name, usable_kernels
from streampca.core.kernels.device import current_device
from streampca.sizes import SIZES

# No S3 client in a test may find real credentials, a real endpoint or instance metadata.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    MPLBACKEND="agg",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)

# A shell has its background jobs ignore Ctrl-C, which many tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[kernel_name()] if current_device() else usable_kernels())
def each_kernel(request, monkeypatch):
    monkeypatch.setenv("STREAMPCA_KERNEL", request.param)
    return request.param


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a few thousand rows make several segments."""

    monkeypatch.setattr(SIZES, "tile_rows_cap", 200)
    monkeypatch.setattr(SIZES, "most_tile_parts", 1)
    monkeypatch.setattr(SIZES, "segment_values", 1)
    monkeypatch.setattr(SIZES, "longest_wide_segment", 1)
    monkeypatch.setattr(SIZES, "least_sparse_segment_tiles", 0)
    monkeypatch.setattr(SIZES, "sparse_chunks_a_band", 1)


@pytest.fixture
def short_segments(monkeypatch):
    """Of about 8,192 rows, in tiles of 4,096."""

    monkeypatch.setattr(SIZES, "most_tile_parts", 1)
    monkeypatch.setattr(SIZES, "most_tile_rows", 4096)
    monkeypatch.setattr(SIZES, "segment_values", 1)
    monkeypatch.setattr(SIZES, "shortest_wide_segment", 8192)


@pytest.fixture
def by(monkeypatch):
    """The options for a route, where there are more columns than rows."""

    def options(route):
        monkeypatch.setattr(SIZES, "most_columns_never_wide", 0 if route == "wide" else 4096)
        return {"solver": "iterative", "tolerance": 1e-13} if route == "iterative" else {}

    return options


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    from tests.servers import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(port, monkeypatch):
    import s3fs

    from tests.servers import HOST, Bucket, Relay

    with Relay(port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{relay.server_port}")
        s3fs.S3FileSystem.clear_instance_cache()
        yield Bucket(port, relay)
