"""Measures how `skysift batch` scales: with sequences, with jobs, and with files to list and to skip.

Usage: batch_scaling.py SKYSIFT [--sequences 10] [--size 512x512] [--frames 40] [--files 100000]
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

REPEATS = 3
FILES_PER_FOLDER = 1000


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.cpu_seconds:.2f} s of CPU, {self.mebibytes:.0f} MiB"


def median(costs: list[Cost]) -> Cost:
    return sorted(costs)[len(costs) // 2]


class Bench:
    def __init__(self, skysift: str, scratch: Path) -> None:
        self.skysift, self.scratch, self.output = skysift, scratch, scratch / "output"

    def archive(self, name: str, sequences: int, size: str, frames: int) -> Path:
        """Folders of links to the frames of one simulated night."""
        night, archive = self.scratch / f"{name}-night", self.scratch / name
        simulate = [self.skysift, "simulate", "--size", size, "--frames", str(frames), "--output", str(night)]
        subprocess.run([*simulate, "--quiet"], check=True, stdout=subprocess.DEVNULL)
        for number in range(sequences):
            shutil.copytree(night / "frames", archive / f"night{number}", copy_function=os.link)
        return archive

    def once(self, archive: Path, *flags: str) -> Cost:
        command = [self.skysift, "batch", "satellites", "--device", "cpu", "--quiet", *flags]
        started = time.monotonic()
        log = self.scratch / "log"
        with log.open("w") as file:
            child = subprocess.Popen([*command, "-i", archive, "-o", self.output], stdout=file, stderr=file)
            _, status, usage = os.wait4(child.pid, 0)
        if status != 0:
            raise SystemExit(f"skysift batch failed on {archive}:\n{log.read_text()}")
        return Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)

    def afresh(self, archive: Path, *flags: str) -> Cost:
        costs = []
        for _ in range(REPEATS):
            costs.append(self.once(archive, *flags))
            shutil.rmtree(self.output, ignore_errors=True)
        return median(costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("skysift")
    parser.add_argument("--sequences", type=int, default=10)
    parser.add_argument("--size", default="512x512")
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--files", type=int, default=100_000)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.skysift, Path(scratch))
        small = bench.archive("small", args.sequences, args.size, args.frames)
        large = bench.archive("large", 10 * args.sequences, args.size, args.frames)
        one, two = (bench.afresh(small, "--jobs", jobs) for jobs in "12")
        print(f"{args.sequences} sequences, one job: {one}")
        print(f"{args.sequences} sequences, two jobs: {two} ({two.seconds / one.seconds:.2f} times as long)")
        ten = bench.afresh(large, "--jobs", "2")
        print(f"ten times as many, two jobs: {ten} ({ten.seconds / two.seconds:.2f} times as long)")

        many = bench.archive("many", args.files // FILES_PER_FOLDER, "32x32", FILES_PER_FOLDER)
        print(f"listing {args.files} files: {bench.afresh(many, '--dry-run')}")
        bench.once(many)
        print(f"skipping them when finished: {median([bench.once(many) for _ in range(REPEATS)])}")


if __name__ == "__main__":
    main()
