"""This script relays the caller's frames to ssh or srun, adding heartbeats when there are none.

It is a process of its own, in its own session, so the beats go on while the caller is suspended
or blocked, and end only when the caller does. It runs as a script, and imports nothing of ours.
"""

import os
import select
import struct
import sys


def main(header: struct.Struct, beat: bytes, interval: float) -> None:
    """Copy whole frames from stdin to stdout, so that a heartbeat never lands inside one."""
    pending = bytearray()
    started = False
    while True:
        if select.select([0], [], [], interval)[0]:
            data = os.read(0, 1 << 20)
            if not data:
                return  # the caller is gone, or done
            pending += data
        elif started:  # the caller's first frame shows that the agent is reading
            sys.stdout.buffer.write(beat)
        while len(pending) >= header.size:
            end = header.size + header.unpack_from(pending)[1]
            if len(pending) < end:
                break
            sys.stdout.buffer.write(pending[:end])
            del pending[:end]
            started = True
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(struct.Struct(sys.argv[1]), bytes.fromhex(sys.argv[2]), float(sys.argv[3]))
