"""Progress bars and the debugger, in a real terminal."""

import re
import sys

import pexpect
import pyte
import pytest
from support import script, write

ROWS, COLUMNS = 40, 100


def terminal(source, *args):
    command = [str(write(source)), *args]
    child = pexpect.spawn(
        sys.executable, command, dimensions=(ROWS, COLUMNS), encoding="utf-8", timeout=90
    )
    child.delaybeforesend = None
    return child


@pytest.fixture(autouse=True)
def capable_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("LANG", "C.UTF-8")
    for name in ("COLUMNS", "LINES", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


def screen(child):
    """What the terminal shows at the end, with colours."""
    shown = pyte.Screen(COLUMNS, ROWS)
    pyte.Stream(shown).feed(child.read())
    child.close()
    assert child.exitstatus == 0, shown.display
    rows = enumerate(shown.display)
    return [(text.rstrip(), shown.buffer[y][12].fg) for y, text in rows if text.strip()]


BARS = {
    "tqdm": 'tqdm.tqdm(range(20), bar_format="{l_bar}{bar}| {n}", mininterval=0)',
    "rich": "rich.progress.track(range(20))",
}


@pytest.mark.parametrize("library", BARS)
@pytest.mark.slow
def test_rank_zeros_bar_looks_as_it_does_without_us(library):
    source = f"""
        import rich.progress, tqdm

        @tfoo.parallelize(int(sys.argv[1]))
        def work():
            for step in {BARS[library]}:
                if tfoo.get_rank() and step % 5 == 1:
                    print("step", step)
                time.sleep(0.05)
                tfoo.barrier()

        print("before")
        work()
        print("after")
    """
    plain, parallel = (screen(terminal(source, size)) for size in "12")
    untimed = [[(re.sub(r"\d:\d\d:\d\d", "", t), c) for t, c in rows] for rows in (plain, parallel)]
    assert [row for row in untimed[1] if not row[0].startswith("[rank 1] ")] == untimed[0]
    steps = [re.fullmatch(r"\[rank 1\] .*step (\d+)", text) for text, _ in parallel]
    assert [step[1] for step in steps if step] == ["1", "6", "11", "16"]


DEBUGGED = """
    @tfoo.parallelize(2, timeout=1)
    def work(stopping):
        secret = 100 + tfoo.get_rank()
        try:
            if tfoo.get_rank() in stopping:
                breakpoint()
            total = tfoo.all_reduce(secret, "sum")
        finally:
            print("left")
        return total

    print("total", work(eval(sys.argv[1])))
"""
PROMPT = r"\(Pdb rank (\d)\) "


@pytest.mark.slow
def test_a_breakpoint_opens_pdb_in_the_users_frame_and_nobody_times_out():
    child = terminal(DEBUGGED, "[1]")
    child.expect(PROMPT)
    assert "script.py" in child.before
    assert child.expect([pexpect.TIMEOUT, "Error"], timeout=3) == 0
    child.sendline("p secret * 2")
    child.expect("202")
    child.sendline("!secret = 1")
    child.sendline("continue")
    child.expect("total 101")
    assert child.wait() == 0


@pytest.mark.slow
def test_ranks_that_stop_together_take_turns():
    child = terminal(DEBUGGED, "[0, 1]")
    ranks = []
    for _ in range(2):
        child.expect(PROMPT)
        ranks.append(child.match[1])
        child.sendline("p secret")
        child.expect(rf"10{ranks[-1]}\s+\(Pdb rank {ranks[-1]}\) ")
        child.sendline("c")
    child.expect("total 201")
    assert sorted(ranks) == ["0", "1"]
    assert child.wait() == 0


@pytest.mark.slow
def test_stepping_out_of_the_function_lets_the_call_end():
    child = terminal(DEBUGGED, "[0]")
    seen = ""
    while child.expect([PROMPT, "total 201"]) == 0:
        seen += child.before
        child.sendline("next")
    assert "return total" in seen
    assert "torchfoo/" not in seen
    assert child.wait() == 0


@pytest.mark.parametrize("keys", ["quit\n", "\x04", "\x03"], ids=["quit", "Ctrl-D", "Ctrl-C"])
@pytest.mark.slow
def test_quitting_ends_the_call(keys):
    child = terminal(DEBUGGED, "[0, 1]")
    child.expect(PROMPT)
    child.send(keys)
    rest = child.read()
    child.close()
    assert ("KeyboardInterrupt" if keys == "\x03" else "BdbQuit") in rest
    assert "(Pdb rank" not in rest
    assert "total 201" not in rest


@pytest.mark.slow
def test_with_no_input_a_breakpoint_is_a_clear_error():
    done = script(DEBUGGED, "[1]", check=False)
    assert "rank 1 stopped at a breakpoint, but the caller has no input to read" in done.stderr


@pytest.mark.cpu
@pytest.mark.slow
def test_input_reads_from_the_caller():
    done = script("print(tfoo.launch(lambda: input('name? '))[0])", input="Ada\n")
    assert done.stdout == "name? Ada\n"


@pytest.mark.cpu
@pytest.mark.slow
def test_a_function_may_be_named_like_one_of_ours():
    source = """
        def _live():
            breakpoint()
            return "on"

        def run():
            return _live()

        print(tfoo.launch(run)[0])
    """
    assert script(source, input="p 6 * 7\nc\n").stdout.endswith("42\n(Pdb rank 0) on\n")
