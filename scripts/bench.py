"""Measures the tables of docs/performance.md on this machine, with the peers beside them.

The parts are `gpu`, `scaling`, `files`, `cpu` and `threads`. By default it takes all that the machine allows.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

PEERS = Path(__file__).resolve().parent / "peers"
LAP = 72  # Simulated files, to which the others are links.
NOT_MEASURED = "not measured"
GPU_SIDES = (512, 2048, 4096)

Row = tuple[str, ...]


def output_of(*command: object, cores: int | None = None) -> str:
    """Runs a command, on the first so many cores or on all."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    words = [str(word) for word in command]
    ended = subprocess.run(
        words, capture_output=True, text=True, preexec_fn=lambda: os.sched_setaffinity(0, allowed)
    )
    if ended.returncode != 0:
        sys.exit(f"error: {' '.join(words)} failed:\n{ended.stderr}")
    return ended.stdout


def seconds_of(*command: object, cores: int | None = None) -> float:
    started = time.perf_counter()
    output_of(*command, cores=cores)
    return time.perf_counter() - started


def has_packages(*names: str) -> bool:
    missing = [name for name in names if importlib.util.find_spec(name) is None]
    if missing:
        print(f"A peer is skipped: Python has no {', '.join(missing)}.", file=sys.stderr)
    return not missing


def rate(frames_per_second: float) -> str:
    return f"{frames_per_second:,.{0 if frames_per_second >= 100 else 1}f}"


class Bench:
    """Each part gives a table, its heading first."""

    def __init__(self, skysift: str, scratch: Path, seed: int) -> None:
        self.skysift = skysift
        self.scratch = scratch
        self.seed = seed

    def has_gpu(self) -> bool:
        command = [self.skysift, "bench", "add", "--size", "16x16", "--device", "cuda"]
        return subprocess.run(command, capture_output=True).returncode == 0

    def in_memory(self, pipeline: str, side: int, *options: object, device: str = "cuda") -> Any:
        command = [self.skysift, "bench", pipeline, "--size", f"{side}x{side}", "--device", device, "--json"]
        return json.loads(output_of(*command, "--seed", self.seed, *options))

    def night(self, side: int, frames: int) -> Path:
        """A folder of this many FITS files, all in the page cache."""
        lap, folder = self.scratch / f"lap-{side}", self.scratch / f"night-{side}-{frames}"
        if not lap.exists():
            scene = ["--scene", "weather", "--size", f"{side}x{side}", "--frames", LAP, "--loop"]
            output_of(self.skysift, "simulate", *scene, "--seed", self.seed, "--output", lap)
            # Their times would start again with each lap, as a faulty clock's do.
            for path in (lap / "frames").iterdir():
                path.write_bytes(path.read_bytes().replace(b"DATE-OBS=", b"COMMENT  ", 1))
        if not folder.exists():
            folder.mkdir()
            files = sorted((lap / "frames").iterdir())
            for index in range(frames):
                os.link(files[index % LAP], folder / f"{index:06}.fits")
        return folder

    def run(self, side: int, frames: int, device: str, cores: int | None = None) -> float:
        """The seconds of a whole process."""
        night = self.night(side, frames)
        with tempfile.TemporaryDirectory(dir=self.scratch) as output:
            places = ["--input", night, "--output", output, "--set", "source.interval=1"]
            return seconds_of(self.skysift, "run", "satellites", *places, "--device", device, cores=cores)

    def gpu(self) -> Iterator[Row]:
        peer = has_packages("cupy") and json.loads(output_of(sys.executable, PEERS / "gpu.py", *GPU_SIDES))
        yield "Pipeline", "Size", "Frames/s", "The bus alone", "CuPy", "One frame: median", "p99"
        for pipeline, side in [*(("satellites", side) for side in GPU_SIDES), ("whiten", 2048)]:
            ours = self.in_memory(pipeline, side, "--frames", 4000 if side < 4096 else 1000)
            bus = search = NOT_MEASURED
            if peer:
                theirs, searches = peer["sides"][str(side)], pipeline == "satellites"
                limit = theirs["upload" if searches else "exchange"]
                bus = f"{rate(limit)} ({ours['frames_per_second'] / limit:.0%} reached)"
                search = rate(theirs["search"]) if searches else ""
            delays = (f"{ours[f'{name}_latency_ms']:.2f} ms" for name in ("median", "p99"))
            yield f"`{pipeline}`", f"{side}x{side}", rate(ours["frames_per_second"]), bus, search, *delays
        if peer:
            print(f"A copy within the GPU moves {peer['memory_bandwidth'] / 1e9:,.0f} GB/s.", file=sys.stderr)

    def scaling(self) -> Iterator[Row]:
        yield "Size", "Field", "Detections a frame", "Frames/s", "Kernels, per million pixels"
        usual = [(side, "Usual", ()) for side in (1024, 2048, 4096, 8192)]
        crowded = (2048, "20 times the stars", ("--crowding", 20))
        low_threshold = ("--set", "detect.threshold=2.5")
        noisy = [(side, "A threshold of 2.5 sigma", low_threshold) for side in (2048, 2560)]
        swarming = (2048, "13,000 movers", ("--movers", 13_000))
        for side, field, options in [*usual, crowded, *noisy, swarming]:
            ours = self.in_memory(
                "satellites", side, "--frames", 30 if "--movers" in options else 300, *options
            )
            found, cost = ours["detections_per_frame"], 1e3 * ours["compute_ms"] / (side * side / 1e6)
            # The part `gpu` times these, over more frames.
            speed = "above" if side in GPU_SIDES and not options else rate(ours["frames_per_second"])
            yield f"{side}x{side}", field, f"{found:,.0f}", speed, f"{cost:.0f} µs"

    def files(self) -> Iterator[Row]:
        yield "2048x2048 files", "Whole process", "Frames/s"
        for frames in (12, 20_000):
            seconds = self.run(2048, frames, "cuda")
            yield f"{frames:,}", f"{seconds:.2f} s", rate(frames / seconds)

    def cpu(self) -> Iterator[Row]:
        has_peer, cores = has_packages("cv2", "astropy"), len(os.sched_getaffinity(0))
        yield "Size", "Cores", "Frames/s", "OpenCV", "Ratio"
        for side, frames_per_core in ((512, 500), (2048, 100)):
            for used in sorted({1, cores}):
                frames = frames_per_core * min(used, 6)
                ours, peer = frames / self.run(side, frames, "cpu", used), (NOT_MEASURED, "")
                if has_peer:
                    places = self.night(side, frames_per_core), self.scratch / "peer.csv"
                    theirs = float(output_of(sys.executable, PEERS / "cpu.py", *places, cores=used))
                    peer = rate(theirs), f"{ours / theirs:.1f}"
                yield f"{side}x{side}", str(used), rate(ours), *peer

    def threads(self) -> Iterator[Row]:
        cores, alone = len(os.sched_getaffinity(0)), 0.0
        yield "Threads", "Frames/s", "Over one thread"
        for used in sorted({1, max(cores // 2, 1), cores}):
            options = "--threads", used, "--frames", 100 * min(used, 6)
            ours = self.in_memory("satellites", 2048, *options, device="cpu")["frames_per_second"]
            alone = alone or ours
            yield str(used), rate(ours), f"{ours / alone:.1f}"


PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "gpu": Bench.gpu,
    "scaling": Bench.scaling,
    "files": Bench.files,
    "cpu": Bench.cpu,
    "threads": Bench.threads,
}


def print_table(rows: Iterator[Row]) -> None:
    def print_row(cells: Sequence[str]) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    heading = next(rows)
    print_row(heading)
    print("|---" * len(heading) + "|")
    for row in rows:
        print_row(row)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("skysift")
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--seed", type=int, default=1, help="of the simulated frames")
    args = parser.parse_args()
    if not shutil.which(args.skysift):
        parser.error(f"can't run {args.skysift}")
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        bench, parts = Bench(args.skysift, Path(scratch), args.seed), args.parts or list(PARTS)
        if not args.parts and not bench.has_gpu():
            print("No GPU can be used, so its parts are skipped.", file=sys.stderr)
            parts = ["cpu", "threads"]
        for part in parts:
            print_table(PARTS[part](bench))


if __name__ == "__main__":
    main()
