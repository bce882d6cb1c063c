"""A rank's exit loses nothing that Python's would keep, and nothing of ours hangs."""

import asyncio
import atexit
import ctypes
import gc
import io
import json
import logging
import resource
import shelve
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from pathlib import Path

import pytest
import torch
from support import run, script, write

import torchfoo as tfoo

HOUR = 3600
KEPT = []
SUFFIX = "!"


class Metrics:
    """Flushes in `__del__`, through a file of its own and with the help of globals."""

    def __init__(self):
        self.file, self.itself = open("metrics", "w"), self  # noqa: SIM115

    def __del__(self):
        self.file.write(json.dumps([1]) + SUFFIX)


def leave_writers_open():
    archive, stream = zipfile.ZipFile("a.zip", "w"), tarfile.open("a.tgz", "w|gz")  # noqa: SIM115
    archive.writestr("row", "1")
    (entry := tarfile.TarInfo("row")).size = 1
    stream.addfile(entry, io.BytesIO(b"1"))
    shelf = shelve.open("shelf", writeback=True)  # noqa: SIM115
    shelf["rows"] = []
    shelf["rows"].append(1)
    cycle = [open("in a cycle", "w")]  # noqa: SIM115
    cycle[0].write("text")
    cycle.append(cycle)
    KEPT.extend([archive, stream, shelf, Metrics(), cycle])
    torch.nn.modules.module.register_module_forward_hook(lambda *_: KEPT)
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"buffered", ctypes.c_void_p(libc.fopen(b"from C", b"w")))
    ctypes.CDLL("./hook.so").install()


def test_what_is_left_open_ends_up_whole(start_method, capfd):
    source = """
        #include <stdio.h>
        #include <stdlib.h>
        static void hook(void) { fputs("ran", fopen("C hook", "w")); }
        void install(void) { atexit(hook); }
    """
    run("cc", "-shared", "-fPIC", "-o", "hook.so", write(source, "hook.c", prelude=""))
    tfoo.launch(leave_writers_open, in_place=False)
    with zipfile.ZipFile("a.zip") as archive, tarfile.open("a.tgz") as stream:
        assert archive.read("row") == stream.extractfile("row").read() == b"1"
    with shelve.open("shelf") as shelf:
        assert shelf["rows"] == [1]
    texts = [Path(name).read_text() for name in ("metrics", "in a cycle", "from C", "C hook")]
    assert texts == ["[1]!", "text", "buffered", "ran"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.integration
@pytest.mark.leaves_files
def test_the_writers_of_c_libraries_end_up_whole(start_method):
    import h5py
    import pyarrow.parquet

    def write_rows():
        table = pyarrow.table({"row": [1]})
        KEPT.extend([h5py.File("a.h5", "w"), pyarrow.parquet.ParquetWriter("a.pq", table.schema)])
        KEPT[0]["row"] = [1]
        KEPT[1].write_table(table)

    tfoo.launch(write_rows)
    with h5py.File("a.h5") as file:
        assert file["row"][0] == 1
    assert pyarrow.parquet.read_table("a.pq")["row"].to_pylist() == [1]


@pytest.mark.cpu
def test_a_pending_async_save_is_finished():
    @tfoo.parallelize(2)
    def train():
        import torch.distributed.checkpoint as dcp

        dcp.async_save({"weight": torch.ones(10**7)}, checkpoint_id="saved")

    train()
    assert Path("saved/.metadata").exists()


def upload():
    with open("upload", "ab", buffering=0) as file:
        for _ in range(8):
            file.write(b"x")
            time.sleep(0.5)


def upload_in_a_child():
    subprocess.run("for n in 1 2 3 4 5 6 7 8; do printf x >>upload; sleep 0.5; done", shell=True)


@pytest.mark.parametrize("target", [upload, upload_in_a_child])
def test_a_thread_that_still_works_is_waited_for(target, caplog, recwarn):
    start = tfoo.rank_zero_only(lambda: threading.Thread(target=target).start())
    tfoo.parallelize(2, grace_period=1)(start)()
    assert Path("upload").read_text() == "x" * 8
    assert "for rank 0, where a thread or an exit hook is still working" in caplog.text
    assert not recwarn


@pytest.mark.cpu
def test_a_thread_that_never_stops_working_meets_the_timeout():
    def poll():
        while True:
            time.sleep(0.1)

    with pytest.warns(RuntimeWarning, match="rank 0 returned but didn't exit"):
        tfoo.launch(lambda: threading.Thread(target=poll).start(), timeout=1, grace_period=0)


def test_a_rank_may_work_on_after_the_others_exited_with_zero():
    @tfoo.parallelize(2, grace_period=1)
    def work(last_act):
        if tfoo.get_rank():
            sys.exit(0)
        last_act()
        return "saved"

    assert work(upload) == "saved"
    with pytest.raises(tfoo.WorkerDiedError, match=r"rank 1 .* called sys.exit\(0\)"):
        work(lambda: time.sleep(HOUR))


@pytest.mark.filterwarnings("ignore:rank 0 returned but didn't exit")
@pytest.mark.parametrize(
    "block",
    [
        lambda: setattr(torch.distributed, "destroy_process_group", lambda: time.sleep(HOUR)),
        lambda: threading.Thread(target=time.sleep, args=(HOUR,)).start(),
    ],
    ids=["teardown", "idle thread"],
)
@pytest.mark.cpu
def test_a_step_that_blocks_costs_neither_hooks_nor_files(block):
    def work():
        atexit.register(Path("hook").write_text, "ran")
        KEPT.append(Metrics())
        block()

    tfoo.launch(work, grace_period=1, in_place=False)
    assert (Path("hook").read_text(), Path("metrics").read_text()) == ("ran", "[1]!")


@pytest.mark.cpu
def test_a_finalizer_may_log_from_any_thread(caplog):
    def work():
        gc.set_threshold(10)
        loop = asyncio.new_event_loop()
        for step in range(300):
            future = loop.create_future()
            future.set_exception(ValueError())
            future.cycle = future
            logging.warning("step %d", step)
        loop.close()

    tfoo.launch(work)
    assert sum(message.startswith("step") for message in caplog.messages) == 300


@pytest.mark.cpu
@pytest.mark.slow
def test_a_daemon_thread_in_torch_does_not_abort_the_exit(capfd):
    class Slow:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)  # the thread asks for the GIL meanwhile

    def compute(matrix):
        while True:
            matrix @ matrix

    def work():
        sys.freed_during_finalization = Slow()
        threading.Thread(target=compute, args=[torch.ones(99, 99)], daemon=True).start()

    tfoo.launch(work, start_method="spawn")
    assert "terminate called" not in "".join(capfd.readouterr())


def test_an_exception_may_refer_to_itself():
    def work():
        error = KeyError("mine")
        error.context = {"first": error, "again": [error]}
        raise error

    with pytest.raises(KeyError, match="mine"):
        tfoo.launch(work)


@pytest.mark.slow
def test_with_few_descriptors_a_call_works_or_says_why():
    source = """
        for size in (1, 3, 4, 12, 2):
            try:
                print(tfoo.launch(tfoo.all_reduce, (1,), world_size=size)[0])
            except tfoo.LaunchError as error:
                print("`ulimit -n` is only 51" in str(error))
    """
    done = script(source, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (51, 51)))
    assert done.stdout.split() == ["1.0", "1.0", "True", "True", "1.0"]
