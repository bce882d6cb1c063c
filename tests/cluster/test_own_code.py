"""The user's code reaches a host that lacks it, or has another version. These run on `testbed`."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import run, write
from test_cluster import PYTHON, no_job_is_left  # noqa: F401

pytestmark = [pytest.mark.cluster, pytest.mark.leaves_files]

MODULES = {
    "pkg/__init__.py": "from pkg import model",
    "pkg/model.py": "def version(): return 'new'\ndef fail(): return 1 / 0  # the new line",
    "pkg/plain/late.py": "VALUE = 'late'",  # in a package with no `__init__.py`
    "pkg/data.py": """
        class Data:
            def __len__(self): return 1
            def __getitem__(self, index):
                import only_in_worker
                return only_in_worker.VALUE
    """,
    "only_in_worker.py": "VALUE = 'worker'",
    "never_imported.py": "SECRET = 1",
    "plots.py": "open(__file__.replace('.py', '.txt')).close()",  # which only the caller can do
    "plots.txt": "",
}


@pytest.fixture
def project(monkeypatch):
    """Each host has a /dev/shm of its own."""
    folder = Path(f"/dev/shm/project {os.getpid()}")
    for name, source in MODULES.items():
        write(source, folder / name, prelude="")
    monkeypatch.chdir(folder)
    yield folder
    shutil.rmtree(folder)
    on_node2(f"import shutil; shutil.rmtree({str(folder)!r}, ignore_errors=True)")


def on_node2(code):
    return run("ssh", "node2", PYTHON, input=code).stdout


def put_on_node2(files):
    code = f"for name, text in {[(str(path), text) for path, text in files.items()]}:"
    code += " os.makedirs(os.path.dirname(name), exist_ok=True); open(name, 'w').write(text)"
    on_node2(f"import os\n{code}")


def test_a_host_that_has_none_of_the_project(project):
    source = """
        import importlib, inspect, pkg, pkgutil, plots

        def late():
            from pkg.plain import late
            from pkg.data import Data
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            return late.VALUE, *torch.utils.data.DataLoader(Data(), None, **options)

        def error_of(func):
            try:
                ranks.run(func)
            except Exception as error:
                return str(error.__cause__)

        with tfoo.Ranks(hostnames="node2", preload="pkg") as ranks:
            assert ranks.run(pkg.model.version) == "new"
            listing = lambda: [each.name for each in pkgutil.iter_modules(pkg.__path__)]
            assert ranks.run(listing) == listing() == ["data", "model"]
            assert ranks.run(late) == ("late", "worker")
            assert "# the new line" in error_of(pkg.model.fail)
            assert "'new'" in ranks.run(inspect.getsource, pkg.model.version)
            open(pkg.model.__file__, "w").write("def version(): return 'newer still'")
            importlib.reload(pkg.model)
            assert ranks.run(lambda: pkg.model.version()) == "newer still"
            for needs_more in lambda: __import__("plots"), lambda: __import__("extension"):
                assert "no data files, compiled extensions" in error_of(needs_more)
            assert not ranks.run(lambda: "never_imported" in sys.modules)
    """
    Path("extension.so").touch()
    assert run(PYTHON, write(source)).stderr == ""
    assert on_node2(f"import os; print(os.path.exists({str(project)!r}))") == "False\n"


def test_a_host_with_an_old_copy_and_an_installed_package(project):
    installed = project / "site-packages"
    copies = {project / name: Path(name).read_text() for name in ("pkg/__init__.py", "plots.py")}
    old = {project / "pkg/model.py": "def version(): return 'old'\ndef fail(): pass"}
    put_on_node2(copies | old | {project / "plots.txt": "", installed / "both.py": "BY = 'host'"})
    write("BY = 'caller'", "both.py", prelude="")
    write("BY = 'caller'", "tabnanny.py", prelude="")  # it hides an installed one here too
    source = """
        import pkg, plots

        def work():
            sys.path.append(os.path.abspath("site-packages"))
            assert "tabnanny" not in sys.modules
            import both, tabnanny
            assert "# the new line" in __import__("inspect").getsource(pkg.model.fail)
            return pkg.model.version(), both.BY, tabnanny.BY

        print(*tfoo.launch(work, hostnames="node2", workers_per_host=2))
    """
    done = run(PYTHON, write(source), env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert done.stdout == "('new', 'host', 'caller') ('new', 'host', 'caller')\n"
    assert (
        done.stderr
        == f"node2:{project}/pkg/model.py differs from the caller's, which ranks run instead\n"
    )
    assert "old" in on_node2(f"print(open({str(project / 'pkg/model.py')!r}).read())")


@pytest.mark.parametrize("how", ["script", "module"])
def test_the_command_sends_its_script(project, how):
    source = """
        import socket, sys, torch, torch.distributed as dist
        from pkg import model

        class Data(list):
            pass

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            (item,) = torch.utils.data.DataLoader(Data([model.version()]), None, **options)
            dist.all_gather_object(found := [0, 0], (socket.gethostname(), item, sys.argv[1:]))
            print(found)
            dist.barrier()
            assert not dist.get_rank()  # my line
    """
    write(source, "pkg/train.py", prelude="")
    write(source, "train.py", prelude="")
    arguments = ["a b", "$(touch made)", "'", "-n"]
    target = ["train.py"] if how == "script" else ["-m", "pkg.train"]
    command = sys.executable, "-m", "torchfoo", "--hostnames=node1,node2", "--show-ranks=0"
    done = run(*command, *target, *arguments, check=False)
    assert done.stdout == f"{[(host, 'new', arguments) for host in ('node1', 'node2')]}\n", (
        done.stderr
    )
    assert (done.returncode, done.stderr.count("# my line")) == (1, 1)
    assert done.stderr.startswith("torchfoo: rank 1 on node2 raised")


def test_what_an_import_reads_of_its_host_stays_and_the_rest_is_the_callers(project):
    source = """
        import os, socket, uuid, torch
        HOST, RUN = socket.gethostname(), uuid.uuid4().hex
        SCRATCH = os.environ.get("SSH_CONNECTION", "none")
        CODES, seen = torch.randn(3), []
        def read():
            seen.append(HOST)
            return HOST, SCRATCH != "none", RUN, CODES.tolist()
    """
    write(source, "place.py", prelude="")
    source = """
        import place
        assert tfoo.launch(place.read, hostnames="node2")[0] == ("node2", True, *place.read()[2:])
        print(place.seen)
    """
    assert run(PYTHON, write(source)).stdout == "['node2', 'node1']\n"
