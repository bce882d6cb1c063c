"""A separate process serves the ranks' store, as torchrun's agent does.

nccl polls the store for as long as its group lives. If rank 0 served it, and ended first, every
other rank would print C++ traces each second. The agent can't serve it either, since it forks.
"""

import os
import signal
import traceback

import torch.distributed as dist

from torchfoo._system.files import File


def serve(listener: File, address: str, port: int) -> File:
    """Fork the server. It ends when the file that this returns is closed."""
    read_end, write_end = map(File, os.pipe())
    if os.fork():
        return write_end
    try:
        del write_end
        signal.set_wakeup_fd(-1)  # the agent's handlers stay, and do nothing
        _store = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.fd
        )
        os.read(read_end.fd, 1)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
