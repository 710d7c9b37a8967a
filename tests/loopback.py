"""Run Python commands side by side in this network namespace, after bringing up its only interface."""

import fcntl
import json
import socket
import struct
import subprocess
import sys
import time

SET_FLAGS, UP = 0x8914, 1

with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
processes = [subprocess.Popen([sys.executable, *command]) for command in json.loads(sys.argv[1])]
deadline = time.monotonic() + 240
while None in (ends := [process.poll() for process in processes]) and not any(ends) and time.monotonic() < deadline:
    time.sleep(0.1)
for process in processes:
    process.terminate()
sys.exit(ends != [0] * len(ends))
