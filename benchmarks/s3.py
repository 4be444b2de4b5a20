"""An S3 server on the loopback address, for the tests and benchmarks of a run on an object store."""

import contextlib
import logging
import os
import uuid
from unittest import mock


@contextlib.contextmanager
def bucket():
    """Yields the URL of an empty bucket. This process, and those that it starts, reach no other server."""
    import fsspec
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        **dict.fromkeys(("AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL"), endpoint),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "127.0.0.1",
    }
    try:
        with mock.patch.dict(os.environ, settings), mock.patch.dict(fsspec.config.conf, s3={"endpoint_url": endpoint}):
            fsspec.filesystem("s3").mkdir(name := f"runs-{uuid.uuid4().hex}")
            yield f"s3://{name}"
    finally:
        server.stop()
