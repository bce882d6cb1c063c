"""Property tests of the framing and of cutting output into lines."""

import os
import random
import socket

import pytest

from torchfoo._caller.output import Lines
from torchfoo._protocol.channel import Channel
from torchfoo._system.files import File, scratch_file


@pytest.mark.parametrize("local", [True, False])
def test_messages_and_files_arrive_whole_and_in_order(local):
    rng = random.Random(0)
    fds = [end.detach() for end in socket.socketpair()]
    sender, receiver = (Channel(fd, fd, local=local) for fd in fds)
    blobs = [rng.randbytes(rng.choice([0, 1, 9, 70_000, 600_000])) for _ in range(60)]
    sent = [scratch_file() if rng.random() < 0.4 else blob for blob in blobs]
    received = []
    for item, blob in zip(sent, blobs, strict=True):
        if isinstance(item, File):
            os.write(item.fd, blob)
        sender.send([item])
        received += receiver.receive() if rng.random() < 0.5 else []
    while len(received) < len(sent):
        sender.flush()
        received += receiver.receive()
    assert [os.pread(x.fd, 10**6, 0) if isinstance(x, File) else x for (x,) in received] == blobs
    assert sender.backlog == 0
    sender.close()
    with pytest.raises(EOFError):
        receiver.receive()
    receiver.close()


def test_lines_do_not_depend_on_how_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["a", "bc", " ", "\n", "\r", "\r\n"], k=rng.randrange(30)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        lines = Lines(1)
        pieces = [lines.feed(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(pieces) + lines.feed("", last=True) == Lines(1).feed(text, last=True)
