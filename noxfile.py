"""Plain `nox` runs lint, types and tests. `nox --list` shows the opt-in sessions."""

import os
import tempfile

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True
nox.options.error_on_missing_interpreters = True

TORCH = "torch==2.13.0"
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
def integrations(session):
    """Test with transformers, accelerate, Lightning Fabric, FSDP2 and Hydra."""
    install(session, "test", "integrations")
    session.run("pytest", "-m", "integration", "--numprocesses=2", *session.posargs)


@nox.session
def gpu(session):
    """Run the tests that need a GPU, nccl between two ranks among them. One GPU is enough."""
    install(session, "test")
    session.run("python", "-c", "import torch; assert torch.cuda.is_available(), 'no usable GPU'")
    session.run("pytest", "-m", "gpu", *session.posargs)


@nox.session
def cluster(session):
    """Test on two hosts with ssh, Slurm, Open MPI and MPICH. Needs root, on Debian."""
    install(session, "test", "cluster")
    testbed = os.path.abspath("tests/testbed")
    session.run(testbed, "install", external=True)
    with tempfile.TemporaryDirectory(prefix="bed-") as folder:
        session.env["TMPDIR"] = folder
        try:
            session.run(testbed, "up", external=True)
            pytest = os.path.join(session.bin, "pytest")
            session.run(testbed, "exec", pytest, "-m", "cluster", *session.posargs, external=True)
        finally:
            session.run(testbed, "down", external=True)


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
    """Measure calls beside other launchers. Takes about twenty minutes."""
    install(session, "bench")
    session.run("python", "benchmarks/run.py", *session.posargs)


@nox.session
def soak(session):
    """Make 500 calls, each with a random fault, and run 300 random programs, healthy and not."""
    install(session, "test")
    session.run("python", "tests/soak.py", *session.posargs)
    session.run("python", "tests/soak_programs.py", *session.posargs)
