"""A real S3 server."""

import os
import re
import subprocess

import s3fs

from tests.support.etcd import free_port
from tests.support.launch import find_server, wait_for


class Minio:
    def __init__(self, folder):
        self._program = find_server("minio")
        self._folder = folder
        self._port = free_port()
        url = f"http://127.0.0.1:{self._port}"
        self.env = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "dummy-user",
            "AWS_SECRET_ACCESS_KEY": "dummy-password",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }
        self.files = s3fs.S3FileSystem(
            key="dummy-user", secret="dummy-password", endpoint_url=url, use_listings_cache=False
        )

    def __enter__(self):
        self.start()
        self.files.mkdir("bucket")
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        settings = {"ROOT_USER": "dummy-user", "ROOT_PASSWORD": "dummy-password", "BROWSER": "off", "UPDATE": "off"}
        env = {f"MINIO_{name}": value for name, value in settings.items()}
        env |= {"HOME": str(self._folder), "PATH": os.environ["PATH"]}
        log = self._folder / "log"
        with log.open("w") as output:
            command = [self._program, "server", f"--address=127.0.0.1:{self._port}", self._folder / "data"]
            self.process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        wait_for(lambda: "API:" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def checkpoint_steps(self):
        """From one listing: `glob` makes one for each folder, and fails if that has been deleted meanwhile."""
        manifests = (
            re.fullmatch(r"bucket/run/step-(\d+)[^/]*/manifest.json", path) for path in self.files.find("bucket")
        )
        return sorted(int(manifest[1]) for manifest in manifests if manifest)
