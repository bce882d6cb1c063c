"""The `torchfoo` command. Most tests run one script under it and under torchrun."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pexpect
import pytest
import torch
from support import files, run, start, torchrun, write

import torchfoo as tfoo
from torchfoo._command import flags, main

pytestmark = pytest.mark.leaves_files  # torchrun does

PRELUDE = """\
import atexit, json, os, signal, sys, time, torch, torch.distributed as dist
atexit.register(time.sleep, 0.5)  # a gloo thread that is still busy would abort the exit
def report(value):
    with open(f"report-{os.environ['RANK']}", "a") as file:
        print(json.dumps(value), file=file)
def join():
    on_gpu = torch.cuda.device_count() > 1
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    on_gpu and torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    return device
"""

AS_MAIN = """
    import __main__, atexit, multiprocessing, pickle, threading
    import neighbour

    class Data(torch.utils.data.Dataset):
        def __len__(self): return 2
        def __getitem__(self, index): return __name__, neighbour.VALUE, os.environ["RANK"]

    def child(_, queue):
        queue.put(Data())

    if __name__ == "__main__":
        report([__file__, sys.argv, sys.path[0], __package__, __spec__ and __spec__.name])
        report([vars(__main__) is globals(), multiprocessing.current_process().name])
        report([os.environ[name] for name in ("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")])
        report([dist.is_initialized(), torch.cuda.is_initialized()])
        report(multiprocessing.get_start_method())
        report(str(pickle.dumps(Data())))
        device = join()
        dist.all_reduce(total := torch.ones(1, device=device))
        report(total.item())
        if dist.get_rank() == 0:
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            report(list(torch.utils.data.DataLoader(Data(), None, **options)))
        else:
            queue = multiprocessing.get_context("spawn").SimpleQueue()
            torch.multiprocessing.spawn(child, (queue,))
            report(type(queue.get()) is Data)
        unclosed = open(f"report-{dist.get_rank()}-unclosed", "w")
        unclosed.write("0")
        atexit.register(lambda: (report(__name__), dist.destroy_process_group()))
        threading.Timer(0.3, report, ["thread"]).start()
        sys.exit()
"""

USES_TORCHFOO = """
    import torchfoo as tfoo

    class Net(torch.nn.Linear):
        pass

    @tfoo.parallelize()
    def train(note):
        note(tfoo.get_rank())
        one = torch.ones(1, device=tfoo.current_device())
        dist.recv(one, 0) if tfoo.get_rank() else dist.send(one, 1)
        return Net(1, 1), tfoo.all_gather(str(tfoo.current_device()))

    notes = []
    for _ in range(2):
        net, devices = train(tfoo.on_caller(notes.append))
    with tfoo.Ranks() as ranks:
        report([type(net) is Net, devices, notes, list(ranks.map(abs, [-1, -2]))])
        report(tfoo.parallelize(tfoo.get_rank)())
"""

TRAINER = """
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    torch.manual_seed(0)
    options = {"per_device_train_batch_size": 2, "use_cpu": not torch.cuda.is_available()}
    data = [{"x": torch.tensor([n / 9])} for n in range(8)]
    arguments = TrainingArguments("out", report_to="none", save_strategy="no", **options)
    Trainer(model := Model(1, 1), arguments, train_dataset=data).train()
    report([arguments.world_size, model.weight.item()])
"""

FABRIC = """
    from lightning.fabric import Fabric

    torch.manual_seed(0)
    (fabric := Fabric(devices=2, strategy="ddp")).launch()
    model = torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.rand(8, 1), 2)):
        fabric.backward(model(batch).sum())
        optimizer.step()
    report([fabric.world_size, model.weight.item()])
"""


def take_reports():
    found = {path.name: path.read_text().splitlines() for path in Path().glob("report-*")}
    for name in found:
        os.remove(name)
    return {name: list(map(json.loads, lines)) for name, lines in found.items()}


def under_both(*arguments):
    """What the ranks report, which must be the same."""
    run(*torchrun("--nproc-per-node=2"), *arguments)
    expected = take_reports()
    done = run("torchfoo", "--standalone", "--nproc_per_node", "2", *arguments)
    assert take_reports() == expected
    assert "torchfoo:" not in done.stderr
    return expected


@pytest.mark.example
@pytest.mark.slow
def test_a_script_runs_as_under_torchrun():
    write(AS_MAIN, "project/train.py", PRELUDE)
    write("VALUE = 7", "project/neighbour.py", "")
    arguments = ["--lr", "a b", "$(false)", "-n", "", "--help", "--", "x"]
    reports = under_both("./project/train.py", *arguments)
    assert reports["report-1"][0][1] == ["./project/train.py", *arguments]
    assert reports["report-1"][-4:] == [2, True, "thread", "__main__"]
    assert reports["report-0-unclosed"] == [0]


@pytest.mark.slow
def test_a_module_runs_as_under_torchrun():
    write("import os; RANK = os.environ['RANK']", "pkg/__init__.py", "")
    source = "from .. import RANK; report([RANK, __name__, __file__, __spec__.name, sys.argv])"
    write(source, "pkg/train/__main__.py", PRELUDE)
    assert under_both("-m", "pkg.train", "-x")["report-1"][0][:2] == ["1", "__main__"]


@pytest.mark.example
@pytest.mark.slow
def test_a_script_that_uses_torchfoo_runs_as_under_torchrun():
    reports = under_both(write(USES_TORCHFOO, prelude=PRELUDE))
    assert reports["report-1"][0][::2] == [True, [1, 1]]


@pytest.mark.example
@pytest.mark.integration
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="these take a GPU for each rank")
@pytest.mark.parametrize("source", [TRAINER, FABRIC], ids=["Trainer", "Fabric"])
def test_a_librarys_script_runs_as_under_torchrun(source):
    reports = under_both(write(source, prelude=PRELUDE))
    assert reports["report-0"] == reports["report-1"]
    assert reports["report-0"][0][0] == 2


FAULTS = {
    "exception": ("1 / 0", 1, "rank 1 on .* raised.*line 15.*ZeroDivisionError"),
    "segfault": ("import ctypes; ctypes.string_at(0)", 139, "rank 1 .*SIGSEGV.*line 15"),
    "missing collective": ("sys.exit()", 1, "rank 1 .*left rank 0 waiting"),
    "exit": ("sys.exit(7)", 7, r"rank 1 .*sys.exit\(7\)"),
}


@pytest.mark.example
@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_shows_its_cause_alone(fault):
    line, status, words = FAULTS[fault]
    source = f"device = join()\ndist.barrier()\nif dist.get_rank():\n    {line}\n"
    source += "dist.all_reduce(total := torch.ones(1, device=device)); total.item()"
    done = run(sys.executable, "-m", "torchfoo", "-n2", write(source, prelude=PRELUDE), check=False)
    assert done.returncode == status, done.stderr
    assert re.search(words, done.stderr, re.DOTALL), done.stderr
    assert len((done.stdout + done.stderr).splitlines()) <= 25, done.stderr
    assert os.path.dirname(tfoo.__file__) not in done.stderr


@pytest.mark.slow
def test_ranks_may_end_in_their_own_time_and_way():
    source = """
        rank = int(os.environ["RANK"])
        time.sleep(2 * (rank == 2))
        print("from", rank, os.environ["COLOUR"], flush=True)
        [sys.exit, os._exit, sys.exit][rank](0)
    """
    options = "-n", 3, "--grace-period=0", "--local-ranks-filter=2", "--env", "COLOUR=r=d"
    done = run("torchfoo", *options, "--devices=cpu", write(source, prelude=PRELUDE))
    assert (done.stdout, done.stderr) == ("[rank 2] from 2 r=d\n", "")


@pytest.mark.slow
@pytest.mark.cpu
def test_a_fork_ends_by_itself_and_the_scripts_excepthook_runs():
    source = """
        sys.excepthook = lambda kind, *_: report(kind.__name__)
        join()
        if not (child := os.fork()):
            sys.exit(3)
        report(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        1 / 0
    """
    done = run("torchfoo", write(source, prelude=PRELUDE), check=False)
    assert (done.returncode, done.stderr.count("ZeroDivisionError")) == (1, 1)
    assert take_reports() == {"report-0": [3, "ZeroDivisionError"]}


@pytest.mark.slow
def test_sigterm_reaches_the_scripts_handler():
    source = """
        signal.signal(signal.SIGTERM, lambda *_: (report("saved"), sys.exit(0)))
        report("started")
        time.sleep(3600)
    """
    process = start("torchfoo", "-n", 2, write(source, prelude=PRELUDE))
    files("report-*", 2)
    process.terminate()
    assert (process.communicate()[0], process.returncode) == ("", -signal.SIGTERM)
    assert list(take_reports().values()) == [["started", "saved"]] * 2


@pytest.mark.slow
def test_a_breakpoint_and_ctrl_c_in_a_terminal():
    source = "secret = 40\nif os.environ['RANK'] == '1':\n    breakpoint()\ntime.sleep(3600)"
    path = write(source, prelude=PRELUDE)
    child = pexpect.spawn("torchfoo", ["-n", "2", str(path)], encoding="utf-8", timeout=90)
    child.expect(r"\(Pdb rank 1\) ")
    child.sendline("p secret + 2")
    child.expect(r"42\s+\(Pdb")
    child.sendintr()
    child.expect(r"interrupted(?s:.*)time\.sleep\(3600\)")
    child.read()
    assert child.wait() == 130


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("way", ["static", "loopback for host 0", "static endpoint", "c10d"])
def test_one_command_on_each_host(way):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def options(host):
        return {
            "static": f"--master-port={port} --node-rank {host}",
            "loopback for host 0": f"--master_port {port} --node-rank {host} "
            f"--master-addr 127.0.0.{1 + host}",
            "static endpoint": f"--rdzv-endpoint 127.0.0.1:{port} --node-rank {host}",
            "c10d": f"--rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:{port} --rdzv_id=7",
        }[way].split()

    source = "join(); dist.barrier(); report([os.environ['GROUP_RANK'], dist.get_world_size()])"
    path = write(source, prelude=PRELUDE)
    counts = (2, 2) if way == "c10d" else (1, 2)  # there either host may come first
    hosts = [
        start("torchfoo", "--nnodes=2", *options(host), "--nproc-per-node", count, path)
        for host, count in enumerate(counts)
    ]
    outputs = [host.communicate()[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    by_rank = "0" * counts[0] + "1" * counts[1]
    assert take_reports() == {f"report-{n}": [[h, len(by_rank)]] for n, h in enumerate(by_rank)}


@pytest.mark.slow
@pytest.mark.cpu
def test_a_pasted_torchrun_line():
    source = """
        rank = os.environ["RANK"]
        print("out", rank, os.environ["ROLE_NAME"], os.environ["TORCHELASTIC_RUN_ID"])
        print("err", rank, file=sys.stderr)
        report(b"spawn_main" in open("/proc/self/cmdline", "rb").read())
    """
    line = "--nnode 1 --nproc 2 --rdzv_backend c10d --rdzv_endpoint localhost:0 --rdzv_id job "
    line += "--role trainer -r 3 --tee 0:1,1:2 --monitor-interval 5 --start-method spawn"
    done = run("torchfoo", *line.split(), write(source, prelude=PRELUDE))
    first, errors = done.stderr.split("\n", 1)
    folder = first.removeprefix("torchfoo: the log files are in ")
    assert (done.stdout, errors) == ("out 0 trainer job\n", "[rank 1] err 1\n")
    assert "out 1 trainer job" in next(Path(folder).glob("*/rank1.log")).read_text()
    assert list(take_reports().values()) == [[True]] * 2


@pytest.mark.slow
@pytest.mark.cpu
def test_rank_zeros_bytes_go_through_unchanged():
    data = bytes(range(256)) * 1000 + "é".encode()[:1]
    Path("data").write_bytes(data)
    source = "os.environ['RANK'] == '0' and sys.stdout.buffer.write(open('data', 'rb').read())"
    line = ["torchfoo", "-n2", write(source, prelude=PRELUDE)]
    assert subprocess.run(line, stdout=subprocess.PIPE, timeout=350).stdout == data


@pytest.mark.slow
@pytest.mark.cpu
def test_a_closed_stdout_is_one_line():
    line = ["torchfoo", "-n2", write("while True: print(1)", prelude=PRELUDE)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        errors = process.stderr.read().decode()
    assert (process.returncode, errors.count("\n")) == (1, 1), errors
    assert errors.startswith("torchfoo: can't write the ranks' output")


def in_this_process(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["torchfoo", *arguments])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as caught:
        main.main()
    return caught.value.code, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give a script"),
        ("missing.py", "no script 'missing.py'"),
        ("-m json.missing", "no module 'json.missing'"),
        ("-m email", "no module 'email' to run"),
        ("-n 0 script.py", "--world-size must be at least 1"),
        ("-n", "expected one argument"),
        ("--nprocs=secret script.py", "unknown option --nprocs; "),
        ("--master 2 script.py", "could be --master-addr or --master-port"),
        ("--tee 4 script.py", "--tee takes 0, 1, 2 or 3"),
        ("--rdzv-backend etcd script.py", "--rdzv-backend must be one of"),
        ("--nproc-per-node=many script.py", "--nproc-per-node must be an integer"),
        ("--nproc-per-node=2 --workers-per-host=2 script.py", "not both"),
        ("--nnodes=1:4 script.py", "no range"),
        ("--nnodes=2 --node-rank=2 script.py", "--node-rank must be from 0 to 1"),
        ("--nnodes=3 --hostnames=a,b script.py", "hosts 3, but it is 2"),
        ("--env COLOUR script.py", "NAME=VALUE"),
        ("--nnodes=2 --rdzv_backend c10d script.py", "needs an --rdzv-endpoint"),
        ("--no_python script.py", "give a Python script"),
        ("-n 2 --log-dir /dev/null/x script.py", "--log-dir can't be used"),
        pytest.param("-n 2 --show-ranks 5 script.py", "--show-ranks has 5", marks=pytest.mark.slow),
    ],
)
def test_bad_input_is_one_line(monkeypatch, capsys, arguments, words):
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    write("")
    status, output = in_this_process(monkeypatch, capsys, *arguments.split())
    assert (status, output.count("\n")) == (2, 1)
    assert words in output


def test_help_and_version_and_every_flag_of_torchruns(monkeypatch, capsys):
    assert in_this_process(monkeypatch, capsys, "--version") == (
        0,
        f"torchfoo {tfoo.__version__}\n",
    )
    status, text = in_this_process(monkeypatch, capsys, "--help")
    assert status == 0
    assert all(action.help for action in flags.make_parser()._actions)
    if torch.__version__ < "2.15":  # a later flag gets the general refusal
        from torch.distributed.run import get_args_parser

        for flag in (a.option_strings[0] for a in get_args_parser()._actions if a.option_strings):
            if not re.search(rf"\s{flag}\b", text):
                with pytest.raises(ValueError, match="isn't supported"):
                    flags.spelled_out([flag])
