"""The `torchfoo` command beside torchrun, from start to exit. Prints JSON, in median seconds."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

from launchers import TORCHRUN, timed

ROUNDS = 3
COMMANDS = {"torchfoo": [sys.executable, "-m", "torchfoo"], "torchrun": TORCHRUN}
ALL_REDUCE = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


def compare(script, ranks):
    times = {name: [] for name in COMMANDS}
    for _ in range(ROUNDS):
        for name, command in COMMANDS.items():
            words = [*command, f"--nproc-per-node={ranks}", script]
            run = partial(subprocess.run, words, check=True, stdout=subprocess.DEVNULL)
            times[name].append(timed(run))
    return {name: median(each) for name, each in times.items()}


if __name__ == "__main__":
    Path("all_reduce.py").write_text(ALL_REDUCE)
    scripts = {"all_reduce": "all_reduce.py", "DDP step": Path(__file__).with_name("launchers.py")}
    print(
        json.dumps({f"{k}, {n} ranks": compare(v, n) for k, v in scripts.items() for n in (2, 8)})
    )
