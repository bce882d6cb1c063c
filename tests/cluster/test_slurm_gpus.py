"""Slurm's GPUs, fanning out under srun, and submitit. These run on `testbed`."""

import os
import shlex
import signal
from pathlib import Path

import pytest
from support import files, run, until, write
from test_cluster import PYTHON, no_job_is_left, sbatch  # noqa: F401

import torchfoo as tfoo

pytestmark = [pytest.mark.cluster, pytest.mark.leaves_files]


GPUS = """
    import json, socket

    def own_gpu():
        assert tfoo.all_reduce(torch.ones(1, device="cuda")).item() == 1
        names = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return f"{socket.gethostname()[-1]}:{names[tfoo.current_device().index]}"

    options = json.loads(sys.argv[1])
    sys.stdout.write(" ".join(tfoo.launch(own_gpu, **options)) + "\\n")
"""
ALL = "1:0 1:1 1:2 1:3 2:0 2:1 2:2 2:3\n"


@pytest.mark.gpu(4)
@pytest.mark.parametrize(
    ("command", "options", "expected"),
    [
        ("sbatch -N2 --ntasks-per-node=4 --gpus-per-task=1", "{}", ALL),
        ("sbatch -N2 --gpus=5", "{}", "1:0 1:1 1:2 1:3 2:0\n"),
        ("salloc -N1 -w node2 --gpus=2", "{}", "2:0 2:1\n"),
        ("salloc -N1 -w node1 --gres=gpu:3", '{"devices": [2]}', "1:2\n"),
        ("salloc -N2 --gpus-per-node=1", '{"world_size": 2}', "1:0 2:0\n"),
        ("srun -N2 --gpus-per-node=2", '{"workers_per_host": "gpu"}', "1:0 1:1 2:0 2:1\n" * 2),
    ],
    ids=["per task", "uneven", "login node", "devices", "world size", "fan out"],
)
def test_ranks_get_the_jobs_gpus(command, options, expected):
    (program, *request), script = command.split(), [PYTHON, str(write(GPUS)), options]
    if program == "sbatch":
        assert sbatch(*request, f"--wrap={shlex.join(script)}") == expected
    else:
        assert run(program, *request, *script).stdout == expected


def test_a_failure_on_one_host_ends_a_job_that_fans_out():
    source = """
        tfoo.launch(lambda: 1 / 0 if tfoo.get_rank() == 3 else time.sleep(3600), workers_per_host=2)
    """
    done = run("srun", "-N2", "-n2", PYTHON, write(source), check=False)
    assert done.returncode
    assert done.stderr.count("rank 3 on node2 raised") == 2


def test_a_launcher_with_several_processes_on_a_host_cannot_fan_out():
    path = write("tfoo.launch(print, workers_per_host=2)")
    done = run("srun", "-N2", "-n3", PYTHON, path, check=False)
    assert done.stderr.count("but the job that srun started has [2, 1] processes") == 3


def test_an_srun_inside_an_interactive_shell():
    path = write("sys.stdout.write(f'world of {tfoo.get_world_size()};')")
    shell = f"{PYTHON} {path}; srun --overlap -n2 {PYTHON} {path}"
    command = shlex.join(["srun", "--pty", "-n2", "sh", "-c", shell])
    output = run("script", "-qec", command, "/dev/null").stdout
    assert (output.count("world of 1;"), output.count("world of 2;")) == (1, 2)


@pytest.mark.gpu(4)
def test_a_submitit_job_gets_its_gpus_and_its_signal():
    import submitit

    @tfoo.parallelize()
    def train(folder):
        warned = []
        signal.signal(signal.SIGUSR2, lambda *_: warned.append(True))
        Path(folder, f"ready-{tfoo.get_rank()}").touch()
        try:
            until(lambda: warned or Path(folder, "go").exists())
        finally:
            Path(folder, f"warned-{tfoo.get_rank()}-{bool(warned)}").touch()
        return tfoo.all_gather(tfoo.current_device().index)

    def submit():
        executor = submitit.SlurmExecutor("submitit")
        executor.update_parameters(gpus_per_node=2, time=5, setup=[f"export PYTHONPATH={path}"])
        return executor.submit(train, os.getcwd())

    path = shlex.quote(str(Path(__file__).parent.parent))
    job = submit()
    files("ready-*", 2)
    run("scancel", "--signal=USR2", job.job_id)
    files("warned-*-True", 2)
    run("scancel", job.job_id)
    Path("go").touch()
    job = submit()
    until(job.paths.result_pickle.exists)
    assert job.result() == [0, 1]
