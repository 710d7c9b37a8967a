"""moto's S3 server on loopback, in a process of its own. It can be stopped and started again with its objects."""

import subprocess
import sys
import uuid

from tests.support import needs

SERVER = """
import sys
from moto.server import ThreadedMotoServer

port = 0
for command in sys.stdin:
    if command == "start\\n":
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        server.start()
        port = server.get_host_and_port()[1]
    else:
        server.stop()
    print(port, flush=True)
"""


class S3Server:
    def __init__(self, folder, patch):
        self._patch, self.log = patch, folder / "requests.log"

    def __enter__(self):
        s3fs = needs("s3fs")
        needs("flask_cors")
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen([sys.executable, "-c", SERVER], text=True, **pipes)
        settings = {"ENDPOINT_URL": f"http://127.0.0.1:{self.command('start')}", "EC2_METADATA_DISABLED": "true"}
        settings |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "MAX_ATTEMPTS": "1"}
        for name, value in settings.items():
            self._patch.setenv(f"AWS_{name}", value)
        self._patch.setenv("no_proxy", "127.0.0.1")
        self.system = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        self.system.mkdir("bucket")
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def command(self, word):
        print(word, file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())

    def url(self, folder=None):
        """A new prefix, with a copy of the folder."""
        url = f"s3://bucket/{uuid.uuid4().hex[:8]}"
        if folder:
            self.system.put(f"{folder}/", url, recursive=True)
        return url

    def downloads(self, url, suffix):
        """The names of the objects that were fetched, with repeats."""
        paths = (line.partition("GET ")[2].partition(" ")[0] for line in self.log.read_text().splitlines())
        return sorted(path.rpartition("/")[2] for path in paths if path.startswith(url[4:]) and path.endswith(suffix))
