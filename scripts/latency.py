"""Times a daemon from a file's close to its detections in /api/status, and then its idle CPU use.

Usage: latency.py SKYSIFT [--device cpu] [--size 2048x2048] [--rate 2] [--frames 300]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

LAP = 20  # Simulated frames, which are written over and over.
WARM_UP = 10  # Frames that fill the history, and are not timed.
IDLE_SECONDS = 30


def frames_done(address: str) -> int:
    with urllib.request.urlopen(f"{address}/api/status") as response:
        return int(json.load(response)["frames"])


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def time_frames(lap: list[bytes], camera: Path, address: str, count: int, rate: float) -> list[float]:
    """Writes frames at `rate` a second, and returns the seconds that each took after the warm-up."""
    delays, start = [], time.monotonic()
    for index in range(WARM_UP + count):
        time.sleep(max(0.0, start + index / rate - time.monotonic()))
        (camera / f"frame_{index:06}.fits").write_bytes(lap[index % LAP])
        closed = time.monotonic()
        while index >= WARM_UP - 1 and frames_done(address) <= index:
            time.sleep(0.002)
        delays.append(time.monotonic() - closed)
        # The first results take a while, and must not make the next frames late.
        start = max(start, time.monotonic() - (index + 1) / rate)
    return sorted(delays[WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("skysift")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", default="2048x2048")
    parser.add_argument("--rate", type=float, default=2)
    parser.add_argument("--frames", type=int, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        night, camera, output = (Path(scratch, name) for name in ("night", "camera", "output"))
        simulate = [args.skysift, "simulate", "--loop", "--size", args.size, "--frames", str(LAP)]
        subprocess.run([*simulate, "--output", night], check=True, stdout=subprocess.DEVNULL)
        lap = [path.read_bytes() for path in sorted((night / "frames").iterdir())]
        camera.mkdir()
        follow = [args.skysift, "daemon", "satellites", "--device", args.device, "--listen", "0"]
        command = [*follow, "--input", str(camera), "--output", str(output)]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as daemon:
            try:
                line = next(line for line in daemon.stderr or [] if "listening on" in line)
                delays = time_frames(lap, camera, line.split()[-1], args.frames, args.rate)
                for name, share in (("median", 0.5), ("p99", 0.99), ("worst", 1.0)):
                    print(f"{name} {1e3 * delays[round(share * (len(delays) - 1))]:.0f} ms")
                before = cpu_seconds(daemon.pid)
                time.sleep(IDLE_SECONDS)
                print(f"idle {100 * (cpu_seconds(daemon.pid) - before) / IDLE_SECONDS:.2f}% of a core")
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
