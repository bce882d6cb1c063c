"""Two real hosts, with ssh, Slurm, Open MPI and MPICH. These tests run on node1 of `testbed`."""

import inspect
import logging
import os
import random
import shlex
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import ROOT, files, is_alive, run, start, until, write
from test_docs import blocks, follow_tutorial
from test_ranks import EVERYWHERE, EVERYWHERE_PRINTS

import torchfoo as tfoo
from torchfoo._caller import connection
from torchfoo._system import slurm

pytestmark = [pytest.mark.cluster, pytest.mark.leaves_files]

PYTHON, BOTH = sys.executable, ["node1", "node2"]


@pytest.fixture(autouse=True)
def no_job_is_left(clean_room):
    assert socket.gethostname() == "node1", "run these tests with `nox -s cluster`"
    yield
    try:
        until(lambda: not run("squeue", "--noheader").stdout, 30)
    finally:
        run("scancel", "--user=root")


def train():
    torch.manual_seed(0)
    model = tfoo.make_ddp(torch.nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.randn(3, 2, 8, 4):
        optimizer.zero_grad()
        model(batch[tfoo.get_rank()]).square().mean().backward()
        optimizer.step()
    return model.weight.tolist(), tfoo.all_gather(socket.gethostname())


def local_weights():
    return tfoo.parallelize(2)(train)()[0]


def training_script():
    ending = """
import uuid
def place():
    return tfoo.get_rank(), tfoo.get_world_size(), tfoo.get_local_rank()
before = place()
results = [tfoo.parallelize()(train)() for _ in range(2)]
during = tfoo.launch(place)[before[0]]
assert results[0] == results[1] and place() == before
assert before == during or before == (0, 1, 0)
torch.save(results[0], f"result-{uuid.uuid4()}.pt")
"""
    return write(f"import socket\n{inspect.getsource(train)}{ending}")


def sbatch(*arguments):
    """Run a job to its end, and return its output. `--wait` would poll slowly."""
    run("sbatch", "--output=job.out", *arguments)
    until(lambda: not run("squeue", "--noheader").stdout)
    return Path("job.out").read_text()


OPEN_MPI, MPICH = "mpirun.openmpi", "mpiexec.mpich"
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--nnodes=2"]
LAUNCHERS = {
    "srun": (["srun", "-N2", "-n2", PYTHON], BOTH),
    "srun with PMI": (["srun", "-N2", "-n2", "--mpi=pmi2", PYTHON], BOTH),
    "srun on the other host": (["srun", "-w", "node2", "-n2", PYTHON], ["node2"] * 2),
    "Open MPI": ([OPEN_MPI, "--host", "node1,node2", PYTHON], BOTH),
    "Open MPI, rank 0 elsewhere": (
        [OPEN_MPI, "-n", "2", "--map-by", "seq", "--hostfile", "hosts", PYTHON],
        BOTH[::-1],
    ),
    "MPICH": ([MPICH, "-hosts", "node1,node2", "-n", "2", PYTHON], BOTH),
    "MPICH, rank 0 elsewhere": ([MPICH, "-hosts", "node2,node1", "-n", "2", PYTHON], BOTH[::-1]),
    "Open MPI in a job": (["salloc", "-N2", "-n2", OPEN_MPI, PYTHON], BOTH),
    "MPICH in a job": (["salloc", "-N2", "-n2", MPICH, PYTHON], BOTH),
    "torchrun in a job": (
        ["srun", "-N2", "-n2", *TORCHRUN, "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29411"],
        BOTH,
    ),
}


def check_results(count, hosts):
    results = [torch.load(path) for path in Path().glob("result-*.pt")]
    assert results == [(local_weights(), hosts)] * count


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_ranks_get_the_weights_of_a_local_run(launcher):
    command, hosts = LAUNCHERS[launcher]
    Path("hosts").write_text("node2\nnode1\n")
    run(*command, training_script())
    check_results(2, hosts)


def test_torchrun_on_each_host_with_rank_zero_on_the_other():
    command = [*TORCHRUN, "--master-addr=node2", "--master-port=29412"]
    path = str(training_script())
    remote = shlex.join(["env", "-C", os.getcwd(), *command, "--node-rank=0", path])
    other = start("ssh", "node2", remote)
    run(*command, "--node-rank=1", path)
    assert other.wait() == 0
    check_results(2, BOTH[::-1])


@pytest.mark.parametrize("shell", ["sbatch", "salloc"])
def test_plain_python_uses_the_whole_allocation_without_ssh(shell, monkeypatch):
    write("exit 1", "bin/ssh", prelude="#!/bin/sh\n").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=":")
    monkeypatch.setenv("TORCHFOO_START_METHOD", "spawn" if shell == "sbatch" else "forkserver")
    command = PYTHON, str(training_script())
    if shell == "sbatch":
        assert sbatch("-N2", "-n2", f"--wrap={shlex.join(command)}") == ""
    else:
        run("salloc", "-N2", *command)
    check_results(1, BOTH)


def test_any_bytes_and_failures_pass_through_srun():
    source = """
        data = bytes(range(256)) * 40_000
        assert list(tfoo.launch(lambda: data, workers_per_host=2)) == [data] * 4
        print(tfoo.launch(tfoo.get_rank, world_size=2).hostnames)
        tfoo.launch(lambda: 1 / (tfoo.get_rank() - 1))
    """
    done = run("salloc", "-N2", PYTHON, write(source), check=False)
    assert done.stdout == "['node1', 'node1']\n"
    assert "rank 1 on node2 raised" in done.stderr


def test_two_jobs_on_one_host_do_not_collide():
    path = training_script()
    jobs = [start("srun", "-N2", "-n2", PYTHON, path) for _ in range(2)]
    assert [job.wait() for job in jobs] == [0, 0]
    check_results(4, BOTH)


def test_master_addr_and_master_port_win():
    source = "print(*tfoo.launch(lambda: os.environ['MASTER_ADDR'] + os.environ['MASTER_PORT']))"
    env = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29413"}
    assert run(*LAUNCHERS["srun"][0], write(source), env=env).stdout.count("10.77.0.129413") == 4


def test_open_mpi_without_mpi4py_says_what_to_set():
    path = write("sys.modules['mpi4py'] = None; tfoo.launch(print)")
    done = run(*LAUNCHERS["Open MPI"][0], path, check=False)
    assert "set MASTER_ADDR (rank 0's host) for every rank, or install mpi4py" in done.stderr
    run(OPEN_MPI, "-n", "2", PYTHON, path)  # one host needs neither


@pytest.mark.parametrize("launcher", ["srun", "Open MPI", "MPICH"])
@pytest.mark.parametrize("fault", ["1 / 0", "os.kill(os.getpid(), 9)"])
def test_one_failing_rank_ends_the_whole_job(launcher, fault):
    path = write(f"tfoo.launch(lambda: {fault} if tfoo.get_rank() else time.sleep(3600))")
    done = run(*LAUNCHERS[launcher][0], path, check=False)
    assert done.returncode != 0
    assert "ZeroDivisionError" in done.stderr or "kill" in fault


SAVER = """
    @tfoo.parallelize()
    def work():
        stop = []
        signal.signal(signal.SIGUSR1, lambda *_: open(f"usr1-{tfoo.get_rank()}", "w").close())
        signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
        open(f"ready-{tfoo.get_rank()}", "w").close()
        while not tfoo.all_reduce(len(stop), "min"):
            time.sleep(0.05)
        time.sleep(1)
        open(f"saved-{tfoo.get_rank()}", "w").close()

    work()
"""


@pytest.mark.parametrize("target", [["--batch"], ["--full"], []], ids=["batch", "full", "steps"])
def test_scancels_signals_reach_every_rank(target):
    command = f"--wrap=exec {shlex.join([PYTHON, str(write(SAVER))])}"
    job = run("sbatch", "--parsable", "-N2", command).stdout.strip()
    files("ready-*", 2)
    run("scancel", *target, "--signal=USR1", job)
    files("usr1-*", 2)
    run("scancel", *target, "--signal=TERM", job)
    files("saved-*", 2)


def test_the_sbatch_example():
    tutorial = ROOT / "examples/tutorial/3_fault_tolerant.py"
    assert "epoch 1 on 2 ranks" in sbatch(ROOT / "examples/job.sbatch", tutorial, "2", "1")


def test_the_tutorials_last_script():
    assert follow_tutorial(4)[-1].startswith("epoch 9 on 2 ranks")


def test_the_code_in_the_docs():
    (source,) = blocks(ROOT / "docs/clusters.md", "python")
    assert run(PYTHON, write(source, prelude="")).stdout == "['node1', 'node1', 'node2', 'node2']\n"


def test_node_lists_expand_as_scontrol_does():
    rng = random.Random(0)

    def span():
        first, width = rng.randrange(120), rng.choice([1, 1, 2, 3, 4])
        last = f"-{first + rng.randrange(4):0{width}}" * rng.randrange(2)
        return f"{first:0{width}}{last}"

    def pattern():
        groups = [f"[{','.join(span() for _ in range(rng.randint(1, 3)))}]" for _ in range(2)]
        stem = rng.choice(["a", "gpu-", "n1.x", "r2_c"])
        return stem + rng.choice(["", "7", groups[0], f"{groups[0]}-n{groups[1]}"])

    for _ in range(150):
        nodelist = ",".join(pattern() for _ in range(rng.randint(1, 3)))
        assert (
            slurm.expand(nodelist) == run("scontrol", "show", "hostnames", nodelist).stdout.split()
        )


# Started by us, over ssh


@pytest.mark.parametrize("hosts", [BOTH, BOTH[::-1], ["root@node2", "node2"]], ids=str)
def test_ssh_gives_the_weights_of_a_local_run(hosts, start_method):
    results = tfoo.launch(train, hostnames=hosts)
    assert results.hostnames == hosts
    assert list(results) == [(local_weights(), [h.removeprefix("root@") for h in hosts])] * 2


def test_aliases_counts_output_logs_and_settings(capsys, caplog, monkeypatch):
    def work(big):
        print("on", socket.gethostname())
        logging.warning("logged")
        local = tfoo.get_local_rank(), tfoo.get_local_world_size(), os.environ["GROUP_RANK"]
        names = "SET_HERE", "NCCL_ALGO", "ASKED_TOKEN", "MY_TOKEN", "CUDA_VISIBLE_DEVICES"
        return local, os.getcwd(), torch.is_grad_enabled(), [*map(os.environ.get, names)], big + 1

    Path("my config").write_text("Include /etc/ssh/ssh_config\nHost far\n  HostName node2\n")
    odd = "-a $(touch sprung) `b` 'c' \"d\"\n"
    for name, value in {"SET_HERE": odd, "NCCL_ALGO": "Ring", "MY_TOKEN": "secret"}.items():
        monkeypatch.setenv(name, value)
    Path(odd).mkdir()
    monkeypatch.chdir(odd)
    python = Path("../my $(env)").absolute()
    python.symlink_to(sys.prefix)
    with torch.no_grad():
        results = tfoo.launch(
            work,
            (torch.ones(5_000_000),),
            hostnames=["node1", "far"],
            workers_per_host=[1, 2],
            ssh_command=["ssh", "-F", Path("../my config").absolute()],
            python=python / "bin/python",
            env={"ASKED_TOKEN": "given"},
        )
    assert [result[0] for result in results] == [(0, 1, "0"), (0, 2, "1"), (1, 2, "1")]
    assert results[2][1:4] == (os.getcwd(), False, [odd, "Ring", "given", None, None])
    assert results[2][4].sum() == 10_000_000
    assert "[rank 2] on node2\n" in capsys.readouterr().out
    assert sorted(record.rank for record in caplog.records) == [0, 1, 2]


def test_failures_name_the_host():
    def on_node2(fault):
        tfoo.launch(lambda: fault() if tfoo.get_rank() else tfoo.barrier(), hostnames=BOTH)

    with pytest.raises(ZeroDivisionError) as caught:
        on_node2(lambda: 1 / 0)
    assert caught.value.__cause__.hostname == "node2"
    with pytest.raises(tfoo.WorkerDiedError, match=r"rank 1 on node2 died \(killed by SIGABRT"):
        on_node2(os.abort)
    with pytest.raises(tfoo.WorkerStuckError, match="rank 1 on node2 has returned"):
        on_node2(int)


def test_restarts_and_checkpoints_need_no_shared_folder():
    def work():  # each host has a /dev/shm of its own
        saved = tfoo.load_checkpoint(path)
        tfoo.save_checkpoint(path, {"restarts": tfoo.get_restart_count()}, per_host=True)
        tfoo.save_checkpoint("shared.pt", {"big": torch.ones(2_000_000)}, per_host=True)
        tfoo.barrier()
        assert saved or not tfoo.get_rank()
        return saved

    path = f"/dev/shm/{os.getpid()}.pt"
    assert list(tfoo.launch(work, hostnames=BOTH, max_restarts=1)) == [{"restarts": 0}] * 2
    os.remove(path)  # rank 0 comes back on a host without a copy
    assert list(tfoo.launch(work, hostnames=BOTH)) == [{"restarts": 1}] * 2
    assert tfoo.load_checkpoint("shared.pt")["big"].sum() == 2_000_000
    assert os.listdir() == ["shared.pt"]


def test_a_script_needs_no_shared_file_system():
    os.makedirs("/dev/shm/project", exist_ok=True)
    source = """
        class Net(torch.nn.Linear):
            pass
        print(type(tfoo.launch(lambda: Net(1, 1), hostnames="node2")[0]) is Net)
        tfoo.launch(lambda: 1 / 0, hostnames="node2")  # my line
    """
    done = run(
        PYTHON, write(source, "/dev/shm/project/main.py"), cwd="/dev/shm/project", check=False
    )
    assert done.stdout == "True\n"
    assert done.stderr.count("# my line") == 2


def wrapper(name, body):
    path = write(body, name, prelude="#!/bin/sh\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"hostnames": ["node2", "node9"]}, "node9.*Could not resolve hostname"),
        (lambda: {"ssh_command": "ssh -p 9"}, "node2.*Connection refused"),
        (lambda: {"ssh_command": "no-such-ssh"}, "node2.*No such file"),
        (lambda: {"python": "-no such/python"}, "node2.*no such/python: No such file"),
        (lambda: {"python": os.path.realpath(PYTHON)}, "node2.*No module named"),
        (
            lambda: {"python": wrapper("old", "echo; echo torchfoo-python 3.6; cat")},
            "node2 has Python 3.6, and the caller 3",
        ),
        (lambda: {"hostnames": BOTH, "master_addr": "10.77.0.2"}, "node2.*reach the first host"),
    ],
    ids=["unknown", "refused", "no ssh", "no python", "no package", "version", "address"],
)
def test_a_host_that_cannot_start_is_named(options, words):
    with pytest.raises(tfoo.LaunchError, match=f"(?s){words}"):
        tfoo.launch(print, **{"hostnames": "node2", **options()})


def test_banners_and_chatty_shells_are_harmless(capfd):
    chatty = wrapper(
        "chatty", f'printf "Welcome\\n\\377no newline"; echo oops >&2; exec {PYTHON} "$@"'
    )
    assert tfoo.launch(socket.gethostname, hostnames="node2", python=chatty)[0] == "node2"
    assert capfd.readouterr() == ("", "")


def wait_for_ever():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path(f"pid-{os.getpid()}").touch()
    time.sleep(3600)


def rank_pids(count):
    return [int(path.name.removeprefix("pid-")) for path in files("pid-*", count)]


@pytest.mark.parametrize("allocation", [[], ["salloc", "-N2"]], ids=["ssh", "srun"])
def test_a_killed_caller_leaves_no_rank_and_spares_other_calls(allocation):
    source = f"""
        open("caller", "w").write(str(os.getpid()))
        sys.path += {[str(ROOT / "tests"), str(ROOT / "tests/cluster")]!r}
        from test_cluster import wait_for_ever
        tfoo.launch(wait_for_ever, hostnames={BOTH}, grace_period=1)
    """

    def bystander():
        Path(f"started-{tfoo.get_rank()}").touch()
        return until(Path("go").exists, 150)

    with ThreadPoolExecutor() as pool:
        other = pool.submit(tfoo.launch, bystander, hostnames=BOTH)
        caller = start(*allocation, PYTHON, write(source))
        ranks = rank_pids(2)
        files("started-*", 2)
        os.kill(int(Path("caller").read_text()), signal.SIGKILL)
        caller.communicate()
        until(lambda: not any(map(is_alive, ranks)), 20)
        Path("go").touch()
        assert list(other.result()) == [True, True]


def test_a_link_that_dies_silently_ends_both_sides(monkeypatch):
    monkeypatch.setattr(connection, "SILENCE", 5)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(tfoo.launch, wait_for_ever, hostnames=BOTH, grace_period=1)
        ranks = rank_pids(2)
        run("ip", "link", "set", "eth0", "down")
        try:
            with pytest.raises(tfoo.WorkerDiedError, match=r"node2 was lost.*not answered"):
                call.result()
            until(lambda: not any(map(is_alive, ranks)), 20)
        finally:
            run("ip", "link", "set", "eth0", "up")


@pytest.mark.parametrize("launcher", ["ssh", "ssh, rank 0 elsewhere", "srun", "MPICH"])
def test_where_each_hosts_own_name_is_127_0_1_1(launcher):
    for own, other in (BOTH, BOTH[::-1]):
        Path(f"hosts-{own}").write_text(
            f"127.0.0.1 localhost\n127.0.1.1 {own}\n10.77.0.{other[-1]} {other}\n"
        )
    mount = f'mount --bind {os.getcwd()}/hosts-$(hostname) /etc/hosts && exec {PYTHON} "$@"'
    python = wrapper("python", f'exec unshare --mount {wrapper("mounted", mount)} "$@"')
    if launcher in LAUNCHERS:
        run(*LAUNCHERS[launcher][0][:-1], python, training_script())
        check_results(2, BOTH)
    else:
        hosts = BOTH if launcher == "ssh" else BOTH[::-1]
        options = {"hostnames": hosts, "python": str(python)}
        source = f"print(*tfoo.launch(lambda: tfoo.all_reduce(1), **{options}))"
        assert run(python, write(source)).stdout == "1.0 1.0\n"


def test_a_host_name_that_does_not_resolve_makes_no_noise():
    path = write("print(*tfoo.launch(lambda: tfoo.all_reduce(1), world_size=2))")
    done = run("unshare", "--uts", "sh", "-c", 'hostname nowhere && exec "$@"', "sh", PYTHON, path)
    assert (done.stdout, done.stderr) == ("1.0 1.0\n", "")


def test_a_large_argument_with_a_small_dev_shm():
    path = write("print(tfoo.parallelize(2)(lambda x: x + 1)(torch.zeros(50_000_000)).max())")
    small = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    assert run("unshare", "--mount", "sh", "-c", small, "sh", PYTHON, path).stdout == "tensor(1.)\n"


PAUSED = """
    import subprocess
    from torchfoo._caller import connection

    connection.SILENCE = 3  # so that the pause below is several times the limit
    how, job, me = sys.argv[1], os.environ.get("SLURM_JOB_ID"), os.getpid()
    pauses = {
        "suspend": f"scontrol suspend {job}; sleep 10; scontrol resume {job}",
        "Ctrl-Z": f"kill -STOP {me}; sleep 10; kill -CONT {me}",
        "blocked stdout": "sleep 10",
    }

    class Trigger:
        def write(self, text):
            if "started" in text:
                self.pause = subprocess.Popen(pauses[how], shell=True, start_new_session=True)
                if how == "blocked stdout":
                    self.pause.wait()

        def flush(self):
            pass

    @tfoo.parallelize(hostnames=["node1", "node2"], launcher="slurm" if job else "ssh")
    def train():
        tfoo.rank_zero_only(os.write)(1, b"started")
        for _ in range(50):
            print("x" * 100_000)
            tfoo.barrier()
            time.sleep(0.1)
        return "done"

    sys.stdout = Trigger()
    print(train(), sys.stdout.pause.wait(), file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("how", "allocation"),
    [("suspend", ["salloc", "-N2"]), ("Ctrl-Z", []), ("blocked stdout", ["salloc", "-N2"])],
)
def test_a_pause_is_not_a_death(how, allocation):
    assert "done 0\n" in run(*allocation, PYTHON, write(PAUSED), how).stderr


@pytest.mark.parametrize(
    ("prefix", "options", "processes"),
    [
        ([], '{"hostnames": ["node2", "node1"]}', 1),
        (["salloc", "-N2"], "{}", 1),
        (["srun", "-N2", "-n2"], "{}", 2),
    ],
    ids=["over ssh", "over srun", "under srun"],
)
def test_ranks_generators_on_caller_and_in_place(prefix, options, processes):
    done = run(*prefix, PYTHON, write(EVERYWHERE), options)
    assert done.stdout == EVERYWHERE_PRINTS * processes


@pytest.mark.parametrize("prefix", ["", "exec "])
def test_a_job_that_a_step_submits_is_no_rank_of_it(prefix):
    path = write("print(tfoo.get_world_size(), *tfoo.launch(tfoo.get_world_size, world_size=2))")
    path = path if prefix else write("print(*tfoo.launch(tfoo.get_rank, launcher='slurm'))")
    job = ["sbatch", "--output=job.out", "-N2", "--mem=0", f"--wrap={prefix}{PYTHON} {path}"]
    step = f'[ "$SLURM_PROCID" = 1 ] || SLURM_MEM_PER_CPU=1 {shlex.join(job)}'
    run("srun", "-n2", "sh", "-c", step)
    until(lambda: not run("squeue", "--noheader").stdout)
    assert Path("job.out").read_text() == ("1 2 2\n" if prefix else "0 1\n")


def test_a_slow_prolog_is_awaited():
    source = """
        from torchfoo._caller import connection
        connection.SILENCE = 4
        print(*tfoo.launch(tfoo.get_rank))
    """
    conf = Path(os.environ["SLURM_CONF"])
    before = conf.read_text()
    prolog = wrapper("prolog", '[ "$SLURMD_NODENAME" = node1 ] || /bin/sleep 12')
    try:
        conf.write_text(f"{before}Prolog={prolog}\n")
        run("scontrol", "reconfigure")
        time.sleep(1)  # the nodes read it in their own time
        output = sbatch("-N2", f"--wrap={PYTHON} {write(source)}")
    finally:
        conf.write_text(before)
        run("scontrol", "reconfigure")
    assert "Waiting for Slurm to start a step on node2" in output
    assert output.endswith("\n0 1\n")


def test_a_heterogeneous_job_is_refused_unless_a_part_will_do():
    source = "print(*tfoo.launch(tfoo.get_rank, world_size=2)); tfoo.launch(print)"
    output = sbatch("-N1", f"--wrap={PYTHON} {write(source)}", ":", "-N1")
    assert output.startswith("0 1\n")
    assert "all parts of a heterogeneous Slurm job" in output


def test_a_map_shares_its_items_between_hosts_by_their_speed():
    def work(item):
        time.sleep(0.2 if socket.gethostname() == "node2" else 0.01)
        return socket.gethostname(), item + 1

    with tfoo.Ranks(hostnames=BOTH) as ranks:
        hosts, values = zip(*ranks.map(work, torch.ones(100, 20_000)), strict=True)
        assert 0 < hosts.count("node2") < 35
        assert torch.stack(values).eq(2).all()
        found = []
        with pytest.raises(tfoo.WorkerDiedError, match="It had item 30 "):
            found.extend(ranks.map(lambda n: os.abort() if n == 30 else work(n)[1], range(99)))
        assert found == list(range(1, 31))


@pytest.mark.parametrize("launcher", ["salloc -N2", "srun -N2 --ntasks-per-node=1"])
def test_the_command_uses_a_slurm_job_whole(launcher):
    source = """
        import os, socket, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_gather_object(hosts := [None] * dist.get_world_size(), socket.gethostname())
        dist.get_rank() or print(*hosts)
    """
    command = *launcher.split(), PYTHON, "-m", "torchfoo", write(source, prelude="")
    assert run(*command).stdout == "node1 node2\n"
