"""What ranks print and log reaches the caller."""

import contextlib
import ctypes
import io
import logging
import os
import re
import sys
import threading
import tracemalloc
import warnings
from pathlib import Path

import pytest
import torch
from support import script, until

import torchfoo as tfoo


def test_rank_zero_is_unchanged_and_other_ranks_are_prefixed(start_method, capsys):
    @tfoo.parallelize(2)
    def speak():
        print("python")
        ctypes.CDLL(None).printf(b"from C\n")
        print("error", file=sys.stderr)
        tfoo.barrier()
        if tfoo.get_rank():
            print("no newline", end="")

    speak()
    out, err = capsys.readouterr()
    first = [line for line in out.splitlines() if not line.startswith("[rank 1] ")]
    second = [line[9:] for line in out.splitlines() if line.startswith("[rank 1] ")]
    assert (first, second) == (["python", "from C"], ["python", "from C", "no newline"])
    assert sorted(err.splitlines()) == ["[rank 1] error", "error"]


def test_a_call_that_goes_well_prints_and_writes_nothing(start_method, capfd):
    tfoo.launch(lambda: tfoo.make_ddp(torch.nn.Linear(1, 1)), world_size=2)
    assert capfd.readouterr() == ("", "")
    assert os.listdir() == []


@pytest.mark.cpu
def test_output_reaches_the_current_stream_as_it_happens():
    class Watcher(io.StringIO):
        def write(self, text):
            Path(f"saw {text.strip()}").touch()
            return super().write(text)

    @tfoo.parallelize(force=True)
    def work():
        sys.stdout.write("this\n")
        until(Path("saw this").exists)
        print("that", end="", flush=True)
        until(Path("saw that").exists)

    with contextlib.redirect_stdout(Watcher()) as stream:
        work()
    assert stream.getvalue() == "this\nthat"


def test_lines_never_mix(capsys):
    @tfoo.parallelize(3)
    def chatter():
        for _ in range(300):
            for piece in (str(tfoo.get_rank()) * 40, "é" * 3000, "\n"):
                print(piece, end="", flush=True)

    chatter()
    lines = capsys.readouterr().out.splitlines()
    prefixes = ("", "[rank 1] ", "[rank 2] ")
    expected = [prefix + str(rank) * 40 + "é" * 3000 for rank, prefix in enumerate(prefixes)]
    assert sorted(lines) == sorted(expected * 300)


def test_fifty_megabytes_lose_nothing_and_use_bounded_memory():
    class Counter(io.TextIOBase):
        count = 0

        def write(self, text):
            self.count += text.count("x")

    flood = tfoo.parallelize(2)(lambda: [print("x" * 1000) for _ in range(25_000)] and None)
    tracemalloc.start()
    try:
        with contextlib.redirect_stdout(Counter()) as counter:
            flood()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert counter.count == 50_000_000
    assert peak < 20_000_000


def test_bytes_that_are_not_utf8(capsys):
    tfoo.launch(lambda: os.write(1, b"a\xffb\n"), world_size=2, log_dir="logs")
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 1] a\ufffdb", "a\ufffdb"]
    assert next(Path("logs").glob("*/rank1.log")).read_bytes() == b"a\xffb\n"


def test_show_ranks_hides_output_and_records_but_log_dir_keeps_all(capsys, caplog):
    @tfoo.parallelize(3, show_ranks=[1], log_dir=Path("deep/logs"))
    def speak():
        print("printed", tfoo.get_rank())
        logging.getLogger("app").warning("logged %d", tfoo.get_rank())

    speak()
    assert capsys.readouterr().out == "[rank 1] printed 1\n"
    assert caplog.messages == ["logged 1"]
    speak()
    folders = list(Path("deep/logs").iterdir())
    assert len(folders) == 2
    for rank in range(3):
        text = (folders[0] / f"rank{rank}.log").read_text()
        assert re.fullmatch(f"printed {rank}\n.* WARNING app: logged {rank}\n", text)


def test_show_ranks_takes_no_rank_beyond_the_world():
    with pytest.raises(ValueError, match="show_ranks has 2, but there are 2 ranks"):
        tfoo.launch(int, world_size=2, show_ranks=2)


def test_log_dir_keeps_output_up_to_a_crash_and_the_error_names_the_file(start_method):
    @tfoo.parallelize(2, show_ranks=[], log_dir="logs")
    def crash():
        if tfoo.get_rank():
            print("last words", end="")
            ctypes.string_at(0)

    with pytest.raises(tfoo.WorkerDiedError) as caught:
        crash()
    log = Path(str(caught.value).rpartition("Its whole output is in ")[2])
    assert log.name == "rank1.log"
    assert log.read_text().startswith("last wordsFatal Python error: Segmentation fault")


def test_records_reach_the_callers_handlers_once_each(start_method, caplog):
    logger = logging.getLogger("app.train")
    caplog.set_level(logging.INFO, "app")

    @tfoo.parallelize(2)
    def work():
        logger.debug("too quiet")
        logger.info("loss %.1f", 0.5, extra={"step": 3})

    work()
    seen = sorted((r.rank, r.name, r.levelname, r.message, r.step) for r in caplog.records)
    assert seen == [(rank, "app.train", "INFO", "loss 0.5", 3) for rank in (0, 1)]


@pytest.mark.cpu
def test_unpicklable_records_and_exceptions(caplog):
    @tfoo.parallelize(force=True)
    def work():
        try:
            raise KeyError("inner")
        except KeyError:
            logging.exception("held %s", threading.Lock(), extra={"lock": threading.Lock()})

    work()
    (record,) = caplog.records
    assert "lock object" in record.message
    assert "lock object" in record.lock
    assert "KeyError: 'inner'" in caplog.text


@pytest.mark.cpu
def test_a_filter_on_the_callers_logger_holds(caplog, monkeypatch):
    log = logging.getLogger("filtered")
    monkeypatch.setattr(log, "filters", [lambda record: record.msg != "secret"])
    tfoo.launch(lambda: (log.error("secret"), log.error("public")))
    assert caplog.messages == ["public"]


def test_records_from_loader_workers(caplog):
    def collate(batch):
        logging.warning("batch %s", batch)
        return batch

    options = {"num_workers": 2, "collate_fn": collate, "multiprocessing_context": "fork"}
    tfoo.launch(lambda: list(torch.utils.data.DataLoader(range(20), **options)))
    assert sorted(caplog.messages) == sorted(f"batch [{n}]" for n in range(20))


@pytest.mark.slow
def test_basic_config_inside_the_function_and_a_librarys_own_handler():
    Path("library.py").write_text(
        "import logging\nlog = logging.getLogger('library')\nlog.propagate = False\n"
        "log.addHandler(logging.StreamHandler())\n"
    )
    done = script("""
        import logging, library

        @tfoo.parallelize(2)
        def work():
            logging.basicConfig(level=logging.INFO, format="%(levelname)s! %(message)s")
            logging.info("inside")
            library.log.warning("once")

        work()
    """)
    expected = ["INFO! inside", "[rank 1] INFO! inside", "[rank 1] once", "once"]
    assert sorted(done.stderr.splitlines()) == expected


def test_a_log_file_that_a_module_opens_is_not_emptied(module):
    source = """
        import logging
        log = logging.getLogger("filed")
        log.addHandler(logging.FileHandler("app.log", mode="w"))
    """
    module("filed", source)
    from filed import log

    log.warning("before")
    tfoo.launch(lambda: log.warning("inside"), world_size=2)
    log.warning("after")
    log.handlers.pop().close()
    assert Path("app.log").read_text() == "before\ninside\ninside\nafter\n"


def test_warnings_are_shown(capsys):
    tfoo.launch(lambda: warnings.warn("careful", stacklevel=1))
    assert "UserWarning: careful" in capsys.readouterr().err


@pytest.mark.cpu
def test_no_record_is_lost_at_a_crash(caplog):
    def work():
        for number in range(3000):
            logging.warning("%d", number)
        os.kill(os.getpid(), 9)

    with pytest.raises(tfoo.WorkerDiedError):
        tfoo.launch(work)
    assert caplog.messages == list(map(str, range(3000)))


@pytest.mark.cpu
def test_prints_and_records_keep_their_order(capsys):
    def work():
        for number in range(0, 400, 2):
            logging.getLogger("ordered").warning("%d", number)
            print(number + 1)

    logger, handler = logging.getLogger("ordered"), logging.StreamHandler(sys.stdout)
    logger.addHandler(handler)
    try:
        tfoo.launch(work)
    finally:
        logger.removeHandler(handler)
    assert capsys.readouterr().out.split() == list(map(str, range(400)))
