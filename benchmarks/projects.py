"""This times a default call on two ranks, from a project that has 50 modules of its own.

It prints JSON, with medians in seconds. A control process runs in all cases but the first.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LAYER = """
import dataclasses, torch, config
@dataclasses.dataclass
class Options:
    width: int = 8
class Layer(torch.nn.Linear):
    def forward(self, x): return super().forward(x) * config.LR
"""
SCRIPT = """
import time, torchfoo, config
for n in range(49):
    __import__(f"layer{{n}}")
{change}
start = time.perf_counter()
torchfoo.parallelize(2)(lambda: config.LR)()
print(time.perf_counter() - start)
"""
CASES = {
    "as imported": ("LR = 0.1", ""),
    "a setting is changed": ("LR = 0.1", "config.LR = 0.5"),
    "a module reads the rank": ("import os\nLR, RANK = 0.1, os.getenv('RANK')", ""),
}


def seconds(config, change):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.py").write_text(config)
        for n in range(49):
            Path(folder, f"layer{n}.py").write_text(LAYER)
        command = [sys.executable, "-c", SCRIPT.format(change=change)]
        spans = [float(subprocess.check_output(command, cwd=folder)) for _ in range(3)]
    return round(statistics.median(spans), 2)


if __name__ == "__main__":
    print(json.dumps({name: seconds(*case) for name, case in CASES.items()}))
