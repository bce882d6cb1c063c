"""A real Jupyter kernel."""

import json
import re
import textwrap
from types import SimpleNamespace

import pytest
from support import ROOT

manager = pytest.importorskip("jupyter_client.manager")


@pytest.fixture
def cell(monkeypatch, tmp_path):
    """Runs a cell, and returns what the notebook shows for it."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    kernel = manager.KernelManager(transport="ipc", ip="kernel")
    kernel.start_kernel()
    client = kernel.client()
    client.start_channels()
    client.wait_for_ready(90)

    def run(source, answers=(), interrupt_on=None):
        shown, answers = SimpleNamespace(stdout="", stderr="", error="", prompts=[]), list(answers)
        shown.displays, shown.changes = [], []

        def on_output(message):
            content = message["content"]
            if message["msg_type"].endswith(("display_data", "clear_output")):
                shown.changes.append(message["msg_type"])
            if message["msg_type"] == "stream":
                vars(shown)[content["name"]] += content["text"]
                if interrupt_on and shown.stdout.count(interrupt_on) == 2 and not answers:
                    answers.append(kernel.interrupt_kernel())
            elif message["msg_type"] == "display_data":
                shown.displays.append(content["data"])
            elif message["msg_type"] == "error":
                shown.error = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))

        def on_input(message):
            shown.prompts.append(message["content"]["prompt"])
            client.input(answers.pop(0))

        client.execute_interactive(
            textwrap.dedent(source),
            allow_stdin=True,
            output_hook=on_output,
            stdin_hook=on_input,
            timeout=120,
        )
        return shown

    yield run
    client.stop_channels()
    kernel.shutdown_kernel()


def test_classes_redefinitions_prints_and_tracebacks(cell, start_method):
    cell("import torch, torchfoo as tfoo")
    cell("class Net(torch.nn.Linear): pass")
    cell("def scale(): return 2")
    cell("""
        @tfoo.parallelize(2)
        def train():
            print("scale", scale())
            return tfoo.make_ddp(Net(1, scale()))
    """)
    shown = cell("model = train(); print(type(model) is Net, model.out_features)")
    assert sorted(shown.stdout.splitlines()) == ["True 2", "[rank 1] scale 2", "scale 2"]
    assert shown.stderr == ""
    cell("def scale():\n    return 1 / 0  # in a cell")
    error = cell("train()").error
    assert "return 1 / 0  # in a cell" in error
    assert error.endswith("ZeroDivisionError: division by zero")


@pytest.mark.slow
def test_bars_interrupts_and_the_debugger(cell):
    cell("import time, tqdm, torchfoo as tfoo")
    cell("""
        def bar():
            for _ in tqdm.tqdm(range(3), mininterval=0, bar_format="{l_bar}{bar}"):
                pass
    """)
    assert cell("tfoo.parallelize(2, show_ranks=0)(bar)()").stderr == cell("bar()").stderr

    cell("""
        @tfoo.parallelize(2)
        def wait():
            try:
                print("waiting"); time.sleep(3600)
            finally:
                print("cleaned up")
    """)
    shown = cell("wait()", interrupt_on="waiting")
    assert shown.stdout.count("cleaned up") == 2
    assert "KeyboardInterrupt" in shown.error
    assert "time.sleep(3600)" in shown.error

    cell("""
        @tfoo.parallelize(2)
        def stop():
            secret = 41 + tfoo.get_rank()
            if tfoo.get_rank():
                breakpoint()
            return tfoo.all_gather(secret)
    """)
    shown = cell("print(stop())", answers=["p secret * 2", "c"])
    assert shown.prompts == ["(Pdb rank 1) "] * 2
    assert shown.stdout.endswith("84\n[41, 42]\n")


@pytest.mark.slow
def test_a_kept_model_outlives_interrupts_typos_and_edits(cell):
    cell("""
        import time, torch, torchfoo as tfoo
        class Net(torch.nn.Linear):
            pass
        def build():
            torch.nn.init.zeros_((model := Net(1, 1)).bias)
            return model, torch.optim.SGD(model.parameters(), lr=1)
        def step(model, optimizer):
            optimizer.zero_grad()
            ddp = tfoo.make_ddp(model)
            ddp(torch.ones(1)).backward()
            optimizer.step()
        def train(state):
            step(*state)
            print("waiting"); time.sleep(3600)
        ranks = tfoo.Ranks(2)
        state = ranks.keep(build)
    """)
    assert "KeyboardInterrupt" in cell("ranks.run(train, state)", interrupt_on="waiting").error
    assert "NameError" in cell("ranks.run(lambda state: stpe(*state), state)").error
    cell("""
        def train(state):
            for _ in range(2):
                step(*state)
                yield isinstance(state[0], Net), state[0].bias.item()
    """)
    shown = cell("print(*ranks.run(train, state), type(state.get()[0]) is Net)")
    assert shown.stdout == "(True, -2.0) (True, -3.0) True\n"

    cell("""
        def draw():
            import matplotlib.pyplot as plt
            from IPython.display import HTML
            if tfoo.get_rank() == 0:
                plt.plot([1, 2])
                plt.show()
                display(HTML("<b>done</b>"))
    """)
    plot, text = cell("ranks.run(draw); ranks.close()").displays
    assert plot["image/png"].startswith("iVBOR")
    assert text["text/html"] == "<b>done</b>"


@pytest.mark.example
@pytest.mark.slow
def test_the_example_notebook(cell):
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"]
    shown = [cell("".join(c["source"])) for c in cells if c["cell_type"] == "code"]
    assert [each.error for each in shown if each.error] == []
    assert sum(len(each.displays) for each in shown) == 5
    assert float(re.search(r"accuracy: ([\d.]+)%", shown[-1].stdout)[1]) > 90


@pytest.mark.slow
def test_a_display_is_updated_and_cleared(cell):
    cell("""
        import torchfoo as tfoo
        @tfoo.parallelize(2, show_ranks=0)
        def show():
            from IPython.display import clear_output, display
            display("first", display_id=True).update("second")
            clear_output()
    """)
    assert cell("show()").changes == ["display_data", "update_display_data", "clear_output"]


@pytest.mark.slow
def test_a_map_with_a_notebook_bar_in_the_ranks(cell):
    cell("import torchfoo as tfoo; from tqdm.notebook import tqdm, trange")
    cell("def work(n): return sum(tqdm(range(n), desc='adding')) + sum(trange(n, desc='more'))")
    shown = cell("with tfoo.Ranks(2) as ranks: print(list(ranks.map(work, [2, 3, 4])))")
    assert (shown.stdout, shown.error) == ("[2, 6, 12]\n", "")
    assert "adding: 100%" in shown.stderr
    assert "more: 100%" in shown.stderr
