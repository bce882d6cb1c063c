"""Ctrl-C, SIGTERM, SIGUSR1 and SIGKILL to a real caller."""

import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import files, is_alive, leftovers, start, until, write

import torchfoo as tfoo

STUBBORN = """
    import ctypes, subprocess

    @tfoo.parallelize(2, grace_period=float(sys.argv[1]), max_restarts=1)
    def work():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        child = subprocess.Popen(["sleep", "1000"])
        open(f"pid-{child.pid}", "w").close()
        open(f"pid-{os.getpid()}", "w").close()
        while True:
            ctypes.PyDLL(None).sleep(1000)  # holds the GIL

    work()
"""


def pids(count):
    return [int(path.name.removeprefix("pid-")) for path in files("pid-*", count)]


def test_ctrl_c_runs_finally_blocks_and_shows_where_each_rank_was(start_method):
    path = write("""
        @tfoo.parallelize(2, max_restarts=1)
        def work():
            try:
                open(f"pid-{os.getpid()}", "w").close()
                if tfoo.get_rank():
                    while True: time.sleep(0.01)  # one
                while True: time.sleep(0.01)  # zero
            finally:
                print("cleaned up")

        try:
            work()
        except KeyboardInterrupt as interrupt:
            print("KeyboardInterrupt", interrupt)
        print(list(tfoo.launch(tfoo.get_rank, world_size=2)))
    """)
    caller = start(sys.executable, path)
    pids(2)
    caller.send_signal(signal.SIGINT)
    output = caller.communicate()[0]
    assert output.count("cleaned up") == 2
    assert output.count("KeyboardInterrupt") == 1
    assert output.index("rank 0:") < output.index("# zero") < output.index("rank 1:")
    assert output.endswith("# one\n[0, 1]\n")


def test_a_second_ctrl_c_kills_at_once():
    caller = start(sys.executable, write(STUBBORN), 3600)
    ranks = pids(4)
    caller.send_signal(signal.SIGINT)
    with pytest.raises(Exception, match="timed out"):
        caller.wait(1.5)
    caller.send_signal(signal.SIGINT)
    assert caller.communicate()[0].count("KeyboardInterrupt") == 1
    assert not any(map(is_alive, ranks))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_killed_caller_leaves_no_rank_that_ignores_signals(start_method, number):
    caller = start(sys.executable, write(STUBBORN), 1)
    ranks = pids(4)
    caller.send_signal(number)
    caller.communicate()
    assert caller.returncode == -number
    until(lambda: not any(map(is_alive, ranks)) and not leftovers(), 20)
    assert len(pids(4)) == 4  # no restart


def test_sigusr1_and_sigterm_reach_every_rank_which_has_time_to_save():
    path = write("""
        @tfoo.parallelize(2)
        def work():
            stop = []
            signal.signal(signal.SIGUSR1, lambda *_: open(f"usr1-{os.getpid()}", "w").close())
            signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
            open(f"pid-{os.getpid()}", "w").close()
            while not tfoo.all_reduce(len(stop), "min"):
                time.sleep(0.01)
            time.sleep(1)
            tfoo.save_checkpoint("saved.pt", {"step": 1})

        work()
    """)
    caller = start(sys.executable, path)
    pids(2)
    caller.send_signal(signal.SIGUSR1)
    files("usr1-*", 2)
    caller.terminate()
    assert caller.communicate()[0] == ""
    assert caller.returncode == -signal.SIGTERM
    assert Path("saved.pt").exists()


def test_ctrl_c_breaks_into_packing_and_leaves_no_descriptor():
    class Slow:
        def __reduce__(self):
            signal.raise_signal(signal.SIGINT)
            time.sleep(3600)

    before = psutil.Process().num_fds()
    with pytest.raises(KeyboardInterrupt):
        tfoo.launch(print, (Slow(),))
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_signal_while_the_agent_starts(number):
    caller = start(sys.executable, write("tfoo.launch(time.sleep, (1000,), world_size=2)"))
    until(lambda: len(leftovers()) > 1)
    caller.send_signal(number)
    caller.communicate()
    assert caller.returncode == -number
    until(lambda: not leftovers(), 60)
