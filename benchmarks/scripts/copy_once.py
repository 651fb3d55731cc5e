"""The least that shipping a file with its hash takes: copy_once.py SOURCE DESTINATION."""

import hashlib
import os
import sys

digest, buffer = hashlib.sha256(), memoryview(bytearray(1 << 20))
with open(sys.argv[1], "rb", buffering=0) as source, open(sys.argv[2], "wb") as destination:
    while count := source.readinto(buffer):
        digest.update(buffer[:count])
        destination.write(buffer[:count])
    destination.flush()
    os.fsync(destination.fileno())
print(digest.hexdigest())
