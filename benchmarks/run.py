"""Prints the tables of `docs/performance.md`, and draws its chart: `run.py [ROUNDS]`."""

import compileall
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt
from launchers import LAUNCHERS, TORCHRUN

HERE = Path(__file__).resolve().parent
ROUNDS, RANKS = int(sys.argv[1]) if sys.argv[1:] else 3, (2, 8)
WARM, C10D, STATIC = "torchfoo, warm", "elastic_launch, c10d", "elastic_launch, static"
STAYS_WARM = (WARM, C10D, STATIC, "accelerate")
SCRIPTS = ("packing.py", "state.py", "collectives.py", "loader.py", "sameness.py")
SCRIPTS += ("checkpoints.py", "averaging.py")


def measure(script, *arguments, prefix=(sys.executable,)):
    """Run a script in a new process. Its last line is its result, in JSON."""
    print(script, *arguments, file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*prefix, HERE / script, *map(str, arguments)],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": folder},
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=900,
        )
    if done.returncode:
        sys.exit(done.stderr)
    result = done.stdout.splitlines()[-1]
    print(" ", result, file=sys.stderr)  # so that a later failure loses nothing
    return json.loads(result)


def time_calls():
    """Median seconds of the first call and of later ones. Rounds take the launchers in turn."""
    first, later = defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        for ranks in RANKS:
            for name in LAUNCHERS:
                times = measure("launchers.py", name, ranks, 11 if name in STAYS_WARM else 1)
                first[name, ranks] += times[:1]
                later[name, ranks] += times[1:] or times
    return ({key: median(times) for key, times in table.items()} for table in (first, later))


def steps_per_second():
    speeds = defaultdict(list)
    for _ in range(2 * ROUNDS + 1):
        under_torchrun = [*TORCHRUN, "--nproc-per-node=2"]
        speeds["torchrun"].append(
            measure("costs.py", "throughput", "torchrun", prefix=under_torchrun)
        )
        speeds["torchfoo"].append(measure("costs.py", "throughput", "torchfoo"))
    return speeds


def draw(later):
    figure, axes = plt.subplots(1, len(RANKS), figsize=(9, 3), sharey=True, layout="tight")
    names = sorted(LAUNCHERS, key=lambda name: -later[name, RANKS[0]])
    for plot, ranks in zip(axes, RANKS, strict=True):
        colours = ["#d9480f" if "torchfoo" in name else "#adb5bd" for name in names]
        bars = plot.barh(names, [later[name, ranks] for name in names], color=colours)
        plot.bar_label(bars, fmt="%.3g s", padding=3)
        plot.set(title=f"A repeated call, {ranks} ranks", xscale="log", xlim=(0.03, 100))
        plot.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE.parent / "docs/performance.png", dpi=110)


def table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def main():
    compileall.compile_dir(HERE.parent / "torchfoo", quiet=1)  # as an install would
    others = {script: measure(script) for script in SCRIPTS}
    others |= {name: measure("maps.py", name) for name in ("items", "balance", "tensors", "memory")}
    others["command.py"] = measure("command.py")
    first, later = time_calls()
    memory = {name: measure("costs.py", "memory", name) for name in ("plain", WARM)}
    transfer, sharing = measure("costs.py", "transfer"), measure("costs.py", "sharing")
    growth, repetition = measure("costs.py", "growth"), measure("costs.py", "repetition")
    speeds = steps_per_second()
    alive = {ranks: measure("alive.py", "calls", ranks) for ranks in RANKS}
    records, real = measure("alive.py", "records"), measure("alive.py", "real_script")
    draw(later)

    def ratios(top, one, bottom, other, digits):
        return " / ".join(f"{top[one, n] / bottom[other, n]:.{digits}f}" for n in RANKS)

    peers = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchrunx", "accelerate"))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {peers}")
    table(
        ["seconds", *(f"{when} call, {n} ranks" for n in RANKS for when in ("first", "later"))],
        [
            [name, *(f"{t[name, n]:.3g}" for n in RANKS for t in (first, later))]
            for name in LAUNCHERS
        ],
    )
    ours, theirs = median(speeds["torchfoo"]), median(speeds["torchrun"])
    spread = ", ".join(f"{name} {min(s):.0f} to {max(s):.0f}" for name, s in speeds.items())
    results = {
        "default call, of plain's time": ratios(first, "torchfoo", first, "plain", 2),
        "first warm call, of plain's time": ratios(first, WARM, first, "plain", 2),
        "later warm calls, times faster than plain": ratios(later, "plain", later, WARM, 0),
        **{f"... than {name}": ratios(later, name, later, WARM, 1) for name in (C10D, STATIC)},
        "memory, of plain's": f"{memory[WARM] / memory['plain']:.2f} ({memory[WARM]:.0f} MiB)",
        "1 GiB to / back, in clones": " / ".join(
            f"{transfer[way] / transfer['clone']:.1f}" for way in ("to", "back")
        )
        + f" (a clone takes {transfer['clone']:.2f} s)",
        "8 ranks reading 1 GiB": f"{sharing / 1024:.2f} GiB",
        "steps per second, of torchrun's": f"{ours / theirs:.2f} ({spread})",
        "4 to 40 ranks": ", ".join(
            f"{k} x{growth['40'][k] / v:.1f}" for k, v in growth["4"].items()
        ),
        "200 calls add": ", ".join(f"{amount:.3g} {what}" for what, amount in repetition.items()),
    }
    table(["", "measured"], results.items())
    table(
        ["milliseconds", *(f"{n} ranks" for n in RANKS)],
        [[name, *(f"{alive[n][name] * 1000:.3g}" for n in RANKS)] for name in alive[RANKS[0]]],
    )
    table(["a log record", "microseconds"], [[k, f"{v * 1e6:.3g}"] for k, v in records.items()])
    table(["with transformers", "seconds"], [[k, f"{v:.3g}"] for k, v in real.items()])
    print(json.dumps(others, indent=2))


if __name__ == "__main__":
    main()
