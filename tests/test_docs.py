"""The examples run, and so does the code in the docs."""

import difflib
import doctest
import inspect
import itertools
import os
import re
import shlex
import sys

import pytest
import torch
from support import ROOT, run, start, write

import torchfoo as tfoo
from torchfoo._payload.mirror import settings as caller_settings
from torchfoo._system import identity

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = sorted((ROOT / "examples/tutorial").glob("*.py"))
ON_THE_TEST_BED = {"clusters.md"}  # see test_cluster.py


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.cpu
@pytest.mark.slow
def test_the_first_example(monkeypatch):
    monkeypatch.delenv("TORCHFOO_START_METHOD")
    done = run(sys.executable, ROOT / "examples/digits.py")
    assert done.stdout.startswith("training on 2 ranks (cpu)\nepoch  5")
    assert "[rank 1]" not in done.stdout
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", done.stdout)[1]) > 95
    assert "0.weight" in torch.load("digits.pt")


@pytest.mark.slow
@pytest.mark.cpu
def test_the_language_model_has_the_same_losses_after_a_kill_and_on_other_ranks(monkeypatch):
    command = sys.executable, ROOT / "examples/language_model.py", "--steps=30"
    whole = run(*command, "--checkpoint=whole.pt").stdout.splitlines()
    monkeypatch.setenv("TORCHFOO_WORLD_SIZE", "3")
    with start(*command) as process:
        before = [process.stdout.readline().strip() for _ in range(13)]
        process.kill()
    monkeypatch.setenv("TORCHFOO_WORLD_SIZE", "2")
    after = run(*command).stdout.splitlines()
    assert (before, len(after) in (11, 22), after) == (whole[:13], True, whole[-len(after) :])
    assert float(whole[-1].split()[-1]) < 3.5


@pytest.mark.example
@pytest.mark.slow
def test_the_big_model_has_the_same_losses_when_it_resumes_on_one_rank():
    def losses(steps, ranks, path):
        options = f"--steps={steps}", f"--checkpoint={path}", "--width=32"
        env = {"TORCHFOO_WORLD_SIZE": str(ranks)}
        output = run(sys.executable, ROOT / "examples/big_model.py", *options, env=env).stdout
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    whole = losses(8, 2, "whole.pt")
    assert losses(4, 2, "last.pt") + losses(8, 1, "last.pt") == pytest.approx(whole, abs=2e-3)
    assert (len(whole), whole[-1] < whole[0]) == (8, True)
    assert os.path.exists("last.1.pt")


@pytest.mark.integration
def test_the_sweep():
    output = run(sys.executable, ROOT / "examples/sweep.py").stdout
    losses = {lr: float(loss) for lr, loss in re.findall(r"lr (\S+) +loss +(\S+)", output)}
    assert len(losses) == 10
    assert losses[output.split()[-1]] == min(losses.values()) < 0.5
    assert "pruned at step 10" in output


def follow_tutorial(step, *more):
    """Run a step's command as the page has it, and return the lines that it prints."""
    if not os.path.exists("examples"):
        os.symlink(ROOT / "examples", "examples")
    command = blocks(ROOT / "docs/tutorial.md", "sh")[step - 1]
    return run("env", *shlex.split(command), *more).stdout.splitlines()


@pytest.mark.example
@pytest.mark.slow
def test_the_tutorial_on_one_machine():
    for step, text in enumerate(["epoch 9: ", "epoch 9 on 2 ranks", "epoch 9 on 2 ranks"], 1):
        lines = follow_tutorial(step, "--batch-size", "128")
        assert (len(lines), lines[-1][: len(text)]) == (10, text)
        assert float(lines[-1].split()[-1]) < 0.05
    assert torch.load("model.pt")["model"].keys() == torch.load("snapshot.pt")["model"].keys()
    # The last script goes on from the third's snapshot, and ends where an unbroken run does.
    options = {"env": {"TORCHFOO_WORLD_SIZE": "2"}}
    resumed = run(sys.executable, TUTORIAL[3], 11, 1, "--batch-size=128", **options)
    assert resumed.stdout.startswith("epoch 10 on 2 ranks")
    run(sys.executable, TUTORIAL[2], 11, 11, "--batch-size=128", "--snapshot=whole.pt", **options)
    weights = (torch.load(path)["model"] for path in ("snapshot.pt", "whole.pt"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def changes(old, new):
    lines = difflib.unified_diff(*(path.read_text().splitlines(True) for path in (old, new)), n=0)
    return "".join(line for line in list(lines)[2:] if line[0] in "+-" and line[1:].strip())


def test_the_tutorial_shows_what_changes_from_script_to_script():
    page = ROOT / "docs/tutorial.md"
    assert blocks(page, "diff") == list(itertools.starmap(changes, itertools.pairwise(TUTORIAL)))


def scripts_in(page):
    """A block that imports torchfoo starts a script, and the blocks after it continue that."""
    found = []
    for block in blocks(page, "python"):
        if "import torchfoo" in block or not found:
            found.append("")
        found[-1] += f"{block}\n"
    return found


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(
            source, marks=[pytest.mark.integration] * ("peft" in source), id=f"{page.name}-{number}"
        )
        for page in PAGES
        if page.name not in ON_THE_TEST_BED
        for number, source in enumerate(scripts_in(page))
    ],
)
@pytest.mark.example
@pytest.mark.slow
def test_a_pages_code_runs_and_prints_what_it_says(source):
    """A comment after a `print` is a line of its output."""
    env = {"PYTHONBREAKPOINT": "0"}
    output = run(sys.executable, write(source, prelude=""), env=env).stdout.splitlines()
    assert output
    assert set(re.findall(r"^ *print\(.*\)  # (.*)$", source, re.MULTILINE)) <= set(output)


@pytest.mark.slow
@pytest.mark.cpu
def test_the_commands_in_the_docs():
    """The hosts that they name are both this one here; `test_own_code.py` has two real ones."""
    source = "import os, sys; os.environ['RANK'] == '0' and print(os.environ['WORLD_SIZE'])"
    for name in ("train.py", "pkg/train.py"):
        write(source, name, prelude="")
    texts = "".join(text for page in PAGES for text in blocks(page, "sh"))
    texts = texts.replace("node1,node2", "localhost,127.0.0.1")
    commands = (shlex.split(line, comments=True) for line in re.findall("(?m)^torchfoo .*", texts))
    assert [run(*each).stdout for each in dict.fromkeys(map(tuple, commands))] == [
        "1\n",
        "2\n",
        "2\n",
    ]


def test_the_reference_is_complete():
    api, settings, clusters = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("api", "state", "clusters")
    )
    names = [*tfoo.__all__, *inspect.signature(tfoo.parallelize).parameters]
    assert [name for name in names if not re.search(rf"`(torchfoo\.)?{name}\b", api)] == []
    carried = caller_settings.BEFORE_IMPORTS | caller_settings.AFTER_IMPORTS
    assert [n for n in carried if n.removeprefix("torch.backends.") not in settings] == []
    assert [row.name for row in identity.LAUNCHERS if row.name not in clusters] == []


@pytest.mark.cpu
@pytest.mark.parametrize("name", [n for n in tfoo.__all__ if ">>>" in getattr(tfoo, n).__doc__])
def test_a_docstrings_example_gives_what_it_says(name):
    text = inspect.getdoc(getattr(tfoo, name))
    example = doctest.DocTestParser().get_doctest(
        text, {"torch": torch, "tfoo": tfoo}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_begins_with_an_example(page):
    assert "```" in page.read_text().partition("\n## ")[0]
