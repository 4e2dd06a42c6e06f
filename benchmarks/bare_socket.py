"""What loopback TCP carries between two processes that do nothing else; prints one JSON line."""

import json
import os
import socket
import sys
import time

SIZES = (1 << 16, 1 << 18, 1 << 20, 1 << 22)


def bytes_per_second(size: int, seconds: float) -> float:
    memory = bytearray(os.urandom(size))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if not (sender := os.fork()):
            try:
                connection = socket.create_connection(listener.getsockname())
                while True:
                    connection.sendall(memory)
            finally:
                os._exit(0)
        with listener.accept()[0] as connection:
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                count += connection.recv_into(memory, size, socket.MSG_WAITALL)
    os.waitpid(sender, 0)
    return count / elapsed


if __name__ == "__main__":
    best = max(bytes_per_second(size, float(sys.argv[1]) / len(SIZES)) for size in SIZES)
    print(json.dumps({"bytes_per_s": round(best)}))
