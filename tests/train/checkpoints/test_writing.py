"""`keep` and `wait=False`, also when the writer is killed or the disk is full."""

import errno
import os
import random
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from support import script, until

import torchfoo as tfoo

TOO_BIG = {"big": torch.ones(1_000_000)}


def steps_on_disk():
    return {path.name: tfoo.load_checkpoint(path)["step"] for path in Path().glob("last*.pt")}


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, resource.RLIM_INFINITY))


def free_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@pytest.fixture
def held_writes(monkeypatch):
    """Writes don't end until this event is set."""
    may_end, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: may_end.wait(60) and fsync(fd))
    yield may_end
    may_end.set()


@pytest.mark.parametrize("has_links", [True, False])
def test_keep_leaves_the_saves_before(has_links, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    for step in range(5):
        tfoo.save_checkpoint("last.pt", {"step": step}, keep="3", wait=step % 2)
    tfoo.load_checkpoint("last.pt")
    assert steps_on_disk() == {"last.pt": 4, "last.1.pt": 3, "last.2.pt": 2}
    assert len(os.listdir()) == 3
    tfoo.save_checkpoint("last.pt", {"step": 5})
    assert steps_on_disk() == {"last.pt": 5, "last.1.pt": 3, "last.2.pt": 2}


@pytest.mark.parametrize("renames", range(5))
def test_a_save_that_stops_at_any_rename_loses_only_the_oldest(renames, monkeypatch):
    for step in range(4):
        tfoo.save_checkpoint("last.pt", {"step": step}, keep=4)
    left, replace = iter(range(renames)), os.replace

    def stop_early(*paths):
        if next(left, None) is None:
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stop_early)
        with pytest.raises(KeyboardInterrupt):
            tfoo.save_checkpoint("last.pt", {"step": -1}, keep=4)
    assert steps_on_disk()["last.pt"] == 3
    assert set(steps_on_disk().values()) >= {1, 2, 3}
    tfoo.save_checkpoint("last.pt", {"step": 4}, keep=4)
    assert steps_on_disk() == {"last.pt": 4, "last.1.pt": 3, "last.2.pt": 2, "last.3.pt": 1}


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.cpu
@pytest.mark.slow
def test_a_writer_that_is_killed_at_random_leaves_the_newest_saves_whole(wait):
    @tfoo.parallelize(force=True)
    def save_until_killed(seconds):
        state = {"step": 0, "weights": torch.zeros(200_000)}
        tfoo.load_checkpoint("last.pt", state)
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
        while True:
            state["step"] += 1
            state["weights"] += 1
            tfoo.save_checkpoint("last.pt", state, keep=3, wait=wait)
            Path(f"finished {state['step'] - (not wait)}").touch()

    for step in range(-2, 1):
        state = {"step": step, "weights": torch.full((200_000,), float(step))}
        tfoo.save_checkpoint("last.pt", state, keep=3)
    moments = random.Random(0)
    for _ in range(10):
        with pytest.raises(tfoo.WorkerDiedError):
            save_until_killed(moments.uniform(0, 0.05))
        finished = max((int(p.name.split()[1]) for p in Path().glob("finished *")), default=0)
        steps = steps_on_disk()
        assert steps["last.pt"] >= finished
        assert steps["last.pt"] - 1 in steps.values()
        for name, step in steps.items():
            assert (torch.load(name)["weights"] == step).all()


def test_the_state_is_copied_before_the_save_returns(held_writes):
    state = {"weights": torch.ones(3, device=tfoo.current_device()), "history": [1]}
    tfoo.save_checkpoint("last.pt", state, wait=False)
    state["weights"] += 1
    state["history"].append(2)
    assert not Path("last.pt").exists()
    threading.Timer(0.1, held_writes.set).start()
    loaded = tfoo.load_checkpoint("last.pt")
    assert (loaded["weights"].tolist(), loaded["history"]) == ([1, 1, 1], [1])


def test_ranks_find_what_their_caller_was_still_writing(held_writes):
    tfoo.save_checkpoint("last.pt", {"step": 1}, wait=False)
    threading.Timer(1, held_writes.set).start()
    assert tfoo.parallelize(2)(tfoo.load_checkpoint)("last.pt") == {"step": 1}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("then", ["return", "save", "load", "exit", "yield", "preempt"])
def test_a_failed_write_is_raised(ranks, then):
    @tfoo.parallelize(ranks)
    def train():
        tfoo.save_checkpoint("last.pt", {"step": 1}, keep=2, wait=False)
        tfoo.load_checkpoint("last.pt")
        fill_the_disk()
        if then == "preempt":
            signal.signal(signal.SIGUSR1, lambda *_: tfoo.save_checkpoint("x", TOO_BIG, wait=False))
            signal.raise_signal(signal.SIGUSR1)
        else:
            tfoo.save_checkpoint("last.pt", TOO_BIG, keep=2, wait=False)
        if then == "save":
            tfoo.save_checkpoint("last.pt", {"step": 2})
        elif then == "load":
            tfoo.load_checkpoint("last.pt")
        elif then == "exit":
            raise SystemExit(0)
        elif then == "yield":
            yield

    handler = signal.getsignal(signal.SIGUSR1)
    try:
        with pytest.raises(OSError, match=r"can't save the checkpoint: File too large"):
            list(train())
    finally:
        free_the_disk()
        signal.signal(signal.SIGUSR1, handler)
    assert (steps_on_disk(), os.listdir()) == ({"last.pt": 1}, ["last.pt"])


def test_a_failed_write_is_a_note_on_the_functions_own_error():
    @tfoo.parallelize(1, force=True)
    def train():
        fill_the_disk()
        tfoo.save_checkpoint("last.pt", TOO_BIG, wait=False)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        train()
    assert "File too large" in caught.value.__notes__[0]


@pytest.mark.usefixtures("start_method")
def test_a_restart_finds_a_slow_write_and_tells_of_a_failed_one(caplog, capfd):
    @tfoo.parallelize(2, max_restarts=2)
    def train():
        attempt, fsync = tfoo.get_restart_count(), os.fsync
        os.fsync = lambda fd: time.sleep(0.5) or fsync(fd)
        loaded = tfoo.load_checkpoint("last.pt")
        if attempt == 2:
            return loaded
        if attempt == 1:
            fill_the_disk()
        tfoo.save_checkpoint("last.pt", TOO_BIG if attempt else {"step": 1}, wait=False)
        tfoo.barrier()
        if tfoo.get_rank() == 1:
            raise ZeroDivisionError
        until(lambda: False)

    assert train() == {"step": 1}
    assert "File too large" in caplog.text + capfd.readouterr().err


@pytest.mark.parametrize(("limit", "status"), [(10**9, 0), (1000, 1)])
@pytest.mark.slow
def test_the_end_of_the_process_waits_and_fails_with_the_write(limit, status):
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        log = open("log", "w")
        log.write("kept")
        tfoo.save_checkpoint("last.pt", {{"x": torch.ones(10**7)}}, wait=False)
    """
    done = script(source, check=False)
    assert (done.returncode, Path("last.pt").exists()) == (status, not status)
    assert ("File too large" in done.stderr, Path("log").read_text()) == (status, "kept")


@tfoo.parallelize(2)
def test_a_full_disk_in_a_sharded_save_is_an_error_on_every_rank():
    model = tfoo.make_fsdp(torch.nn.Sequential(*(torch.nn.Linear(400, 400) for _ in range(4))))
    fill_the_disk()
    with pytest.raises(OSError, match="File too large"):
        tfoo.save_checkpoint("last.pt", {"model": model})
    tfoo.save_checkpoint("last.pt", {"model": model}, wait=False)
    with pytest.raises(OSError, match="File too large"):
        tfoo.save_checkpoint("last.pt", {"model": model})
    free_the_disk()
    tfoo.save_checkpoint("last.pt", {"model": model}, wait=False)
    assert len(tfoo.load_checkpoint("last.pt")["model"]) == 8


def test_a_private_checkpoint_stays_private(held_writes):
    Path("last.pt").touch(0o600)
    tfoo.save_checkpoint("last.pt", TOO_BIG, keep=2, wait=False)
    until(lambda: any(size > 1000 for size in sizes_of_hidden_files()))
    assert {path.stat().st_mode & 0o777 for path in Path().iterdir()} == {0o600}
    held_writes.set()
    tfoo.load_checkpoint("last.pt")
    assert [path.stat().st_mode & 0o777 for path in Path().iterdir()] == [0o600] * 2


def sizes_of_hidden_files():
    try:
        return [path.stat().st_size for path in Path().glob(".*")]
    except FileNotFoundError:
        return []


def test_a_file_system_that_cannot_rename_is_named(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(OSError, match=r"can't rename.*Save to a disk.*last\.pt"):
        tfoo.save_checkpoint("last.pt", {})
    assert not os.listdir()


@pytest.mark.parametrize(
    ("path", "options", "text"),
    [
        ("last.pt", {"keep": 0}, "keep must be at least 1"),
        ("last.pt", {"keep": True}, "keep must be an integer"),
        ("last.pt", {"wait": "no"}, "wait must be True or False"),
        ("s3://bucket/last.pt", {}, "not a URL"),
        (".", {}, "it is a folder"),
    ],
)
def test_bad_input_is_refused(path, options, text):
    with pytest.raises((ValueError, TypeError, OSError), match=text):
        tfoo.save_checkpoint(path, {}, **options)
    assert not os.listdir()


def test_a_saved_tensor_can_still_grow():
    queue = torch.ones(2)
    tfoo.save_checkpoint("last.pt", {"queue": queue})
    assert len(queue.resize_(100)) == 100
