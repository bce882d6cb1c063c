"""Plain `nox` runs lint, types and tests. `nox --list` shows the opt-in sessions."""

import os
import tempfile

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True
nox.options.error_on_missing_interpreters = True

TORCH = "torch==2.13.0"
CUDA_TORCH = "torch==2.14.1"  # the release that the simulator is made for
SIDE_BY_SIDE = ["--numprocesses=4"]  # the tests spend much of their time waiting
ONE_MACHINE = ["-m", "not cluster and not integration"]
PROJECT = nox.project.load_toml("pyproject.toml")


def install(session, *groups, torch=TORCH, options=()):
    session.install(*options, torch, "-e", ".", *nox.project.dependency_groups(PROJECT, *groups))
    session.run("python", "-m", "compileall", "-q", "torchfoo")  # even where Python writes no cache


@nox.session
def lint(session):
    """Lint and check the format of all code."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session):
    """Check the package's types."""
    install(session, "types", options=["--no-compile"])  # mypy reads the sources alone
    session.run("mypy")


@nox.session
def tests(session):
    """Run the tests for one machine. Those that need a GPU skip without one."""
    install(session, "test")
    session.run("pytest", *SIDE_BY_SIDE, *session.posargs)


@nox.session
def slow(session):
    """Run the one-machine tests that start many fresh interpreters."""
    install(session, "test")
    selection = "slow and not cluster and not integration"
    session.run("pytest", *SIDE_BY_SIDE, "-m", selection, *session.posargs)


@nox.session
def spawned(session):
    """Run the one-machine tests with spawn, the users' default. `slow` has some for each topic."""
    install(session, "test")
    session.run("pytest", *SIDE_BY_SIDE, "--start-method=spawn", "--timeout=900", *session.posargs)


@nox.session
def coverage(session):
    """Report which branches the one-machine tests reach, in the caller, agents and ranks."""
    install(session, "test", options=["coverage"])
    with tempfile.TemporaryDirectory() as folder:
        session.env["COVERAGE_FILE"] = os.path.join(folder, "data")
        tests = "-m", "pytest", *SIDE_BY_SIDE, *(session.posargs or ONE_MACHINE)
        session.run("coverage", "run", *tests, success_codes=[0, 1])  # it slows timed waits
        session.run("coverage", "combine", "--quiet")
        session.run("coverage", "report")


@nox.session
def integrations(session):
    """Test with transformers, accelerate, Lightning Fabric, FSDP2 and Hydra."""
    install(session, "test", "integrations")
    session.run("pytest", "-m", "integration", "--numprocesses=2", *session.posargs)


def test_on_gpus(session, four=(), two=()):
    """The tests of ranks, and the docs. `four` and `two` are commands that give that many GPUs."""
    ranks = [f"tests/{name}" for name in ("system", "watch", "train", "launcher", "payload/state")]
    for name in ("generators", "ranks", "no_harm", "nothing_is_kept", "port_check"):
        ranks.append(f"tests/test_{name}.py")
    for name in ("failures", "restarts", "signals", "map", "serving"):
        ranks.append(f"tests/caller/test_{name}.py")
    marks = "not (cluster or integration or cpu) and (gpu or not slow)"
    session.run(*four, "pytest", *SIDE_BY_SIDE, "-m", marks, *(session.posargs or ranks))
    if not session.posargs:
        session.run(*two, "pytest", "--numprocesses=2", "-m", "example and not integration")
        session.run(*two, "pytest", "--numprocesses=2", "-m", "integration", "tests/command")


@nox.session
def gpu(session):
    """Run the tests on real GPUs. One is enough for most; with four, nothing skips."""
    install(session, "test", "trainers", torch=CUDA_TORCH)
    session.run("python", "-c", "import torch; assert torch.cuda.is_available(), 'no usable GPU'")
    test_on_gpus(session)


@nox.session
def simulated(session):
    """Run those tests on simulated GPUs. Needs g++. `-- cluster` adds Slurm, `-- soak` soaks."""
    install(
        session, "test", "cluster", "trainers", torch=CUDA_TORCH, options=["-e", "tests/simgpu"]
    )
    session.env["SIMGPU_SPIN"] = "0"  # there are more ranks than cores
    four, two = (("simgpu", f"--gpus={count}", "--") for count in (4, 2))
    if session.posargs[:1] == ["soak"]:
        session.run(*two, "python", "tests/soak_programs.py", *(session.posargs[1:] or ["200"]))
        return
    if session.posargs == ["cluster"]:
        session.posargs.clear()
        on_the_test_bed(session, *four, "pytest", "-m", "cluster and gpu")
    if not session.posargs:
        session.run("pytest", "--numprocesses=3", "tests/simgpu")
    test_on_gpus(session, four, two)


def on_the_test_bed(session, *command):
    testbed = os.path.abspath("tests/testbed")
    session.run(testbed, "install", external=True)
    with tempfile.TemporaryDirectory(prefix="bed-") as folder:
        options = {"env": {"TMPDIR": folder}, "external": True}
        try:
            session.run(testbed, "up", **options)
            session.run(testbed, "exec", *command, **options)
        finally:
            session.run(testbed, "down", **options)


@nox.session
def cluster(session):
    """Test on two hosts with ssh, Slurm, Open MPI and MPICH. Needs root, on Debian."""
    install(session, "test", "cluster")
    on_the_test_bed(session, "pytest", "-m", "cluster", *session.posargs)


@nox.session(python="3.10")
def oldest(session):
    """Run the tests on the oldest Python, torch and cloudpickle that torchfoo supports."""
    install(session, "test", torch="torch==2.8.0")
    session.install("cloudpickle==3.0.0")
    session.run("pytest", *SIDE_BY_SIDE, *ONE_MACHINE, *session.posargs)


@nox.session(python="3.15")
def newest(session):
    """Run the tests on the newest torch, and the newest Python that it is built for."""
    install(session, "test", torch="torch")
    session.install("--upgrade", "torch")
    session.run("pytest", *SIDE_BY_SIDE, *ONE_MACHINE, *session.posargs)


@nox.session
def bench(session):
    """Measure calls beside other launchers. Takes over half an hour."""
    install(session, "bench")
    session.run("python", "benchmarks/run.py", *session.posargs)


@nox.session
def soak(session):
    """Make 500 calls, each with a random fault, and run 300 random programs, healthy and not."""
    install(session, "test")
    session.run("python", "tests/soak.py", *session.posargs)
    session.run("python", "tests/soak_programs.py", *session.posargs)
