"""Random programs, by us and under torchrun: `soak_programs.py [COUNT [FIRST SEED]]`.

Fails on a false alarm in a healthy program, or a wrong name for one that is at fault.
"""

import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import programs
import support


def healthy_by_us(seed):
    try:
        return programs.run_healthy(seed)
    except Exception as error:
        print(f"FALSE ALARM, seed {seed}: {error}", flush=True)
        return False


def under_torchrun(size, *arguments):
    command = support.torchrun(f"--nproc-per-node={size}")
    return support.run(*command, programs.__file__, *arguments, check=False)


def healthy_under_torchrun(seeds):
    """Several programs share a torchrun, whose start takes longer than they do."""
    done = under_torchrun(programs.healthy(seeds[0]).size, *seeds)
    if done.returncode or "Traceback" in done.stderr:
        print(f"FALSE ALARM under torchrun, in one of {seeds}:\n{done.stderr}")
        return 0
    return len(seeds)


def broken_under_torchrun(seed):
    program, victim = programs.broken(seed)
    errors = under_torchrun(program.size, "broken", seed).stderr
    return any(f"{words} rank {victim} on" in errors for words in ("WorkerStuckError:", "because"))


def main(count=300, first=0):
    os.environ["TORCHFOO_START_METHOD"] = "forkserver"
    seeds, batches = range(first, first + count), []
    for size in (2, 3, 4):
        sized = [seed for seed in seeds if programs.healthy(seed).size == size]
        batches += [sized[start : start + 25] for start in range(0, len(sized), 25)]
    with ThreadPoolExecutor(6) as pool:  # the programs mostly sleep
        ours = sum(pool.map(healthy_by_us, seeds))
        verdicts = dict(zip(seeds, pool.map(programs.run_broken, seeds), strict=True))
        swaps = list(pool.map(programs.run_swapped, seeds[: count // 5]))
    print(f"swapped, by us: {sum(swaps)} of {len(swaps)} named")
    wrong = {seed: text for seed, text in verdicts.items() if text not in programs.RIGHT}
    print(f"healthy, by us: {ours} of {count}")
    print(
        f"broken, by us: {dict(Counter(verdicts.values()))}; wrong seeds: {list(wrong)}", flush=True
    )
    # Under a launcher a cycle is left to torch's timeout, and each hang costs a torchrun.
    sample = [seed for seed in seeds if verdicts[seed] == "alone"][: count // 20]
    with ThreadPoolExecutor(3) as pool:
        theirs = sum(pool.map(healthy_under_torchrun, batches))
        named = sum(pool.map(broken_under_torchrun, sample))
    print(f"healthy, under torchrun: {theirs} of {count}")
    print(f"broken, under torchrun: {named} of {len(sample)} named")
    return bool(wrong) or not all(swaps) or (ours, theirs, named) != (count, count, len(sample))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
