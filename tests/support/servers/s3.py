import os
import socket

from tests.support.servers.base import Server

ACCESS_KEY = "stampbus-tests"
BUCKET = "bodies"

CLIENT_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}
"""With these variables and `client_options`, a client contacts only the test server."""


class S3Server(Server):
    """`rclone serve s3` with one bucket, whose objects are the files under `bucket_directory`."""

    name = "s3"
    package = "rclone"

    @property
    def bucket_directory(self):
        return self.directory / "data" / BUCKET

    @property
    def client_options(self):
        return {"key": ACCESS_KEY, "secret": self.password, "endpoint_url": f"http://{self.address}"}

    def delete_queue(self, queue_name):
        raise TypeError("An S3 server has no queues")

    def _launch(self):
        self.bucket_directory.mkdir(parents=True, exist_ok=True)
        command = [self.binaries / "rclone", "serve", "s3", "data", "--addr", self.address]
        options = ["--auth-key", f"{ACCESS_KEY},{self.password}", "--config", "", "--cache-dir", "cache"]
        return self._spawn([*command, *options, "--no-cleanup", "--dir-cache-time", "0s"])

    def _is_ready(self):
        with socket.socket() as client:
            return client.connect_ex((self.host, self.port)) == 0
