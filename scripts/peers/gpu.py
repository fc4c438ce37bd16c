"""What the first GPU's bus and memory can carry, and a simpler search than `satellites` in CuPy.

Usage: gpu.py SIDE...

Prints one JSON object. The search uploads 16-bit frames from pinned memory, measures their shift from the
reference's gradients, subtracts the running mean of the aligned frames, and fetches the peaks of a
matched filter.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import cupy as cp
import cupyx
from cupyx.scipy import ndimage

Image = Any

HISTORY = 24
FRAMES = 100
STAR_SIGMA = 1.25
THRESHOLD = 4.5


def per_second(work: Callable[[], object], repeats: int) -> float:
    """The median of five timings, so that the first, which compiles kernels, does not count."""
    rates = []
    for _ in range(5):
        cp.cuda.runtime.deviceSynchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        cp.cuda.runtime.deviceSynchronize()
        rates.append(repeats / (time.perf_counter() - started))
    return statistics.median(rates)


def bus(side: int) -> dict[str, float]:
    """Frames a second: 16-bit ones going up alone, and with 32-bit ones coming down beside them."""
    raw, whitened = cp.ones((side, side), cp.uint16), cp.ones((side, side), cp.float32)
    sent, fetched = cupyx.zeros_like_pinned(raw), cupyx.zeros_like_pinned(whitened)
    up, down = (cp.cuda.Stream(non_blocking=True) for _ in range(2))

    def upload() -> None:
        raw.set(sent, stream=up)

    def exchange() -> None:
        upload()
        whitened.get(stream=down, out=fetched, blocking=False)

    return {"upload": per_second(upload, FRAMES), "exchange": per_second(exchange, FRAMES)}


def memory_bandwidth() -> float:
    """Bytes a second, read and written together."""
    source, target = (cp.ones(1 << 28, cp.float32) for _ in range(2))
    return per_second(lambda: cp.copyto(target, source), 10) * 2 * int(source.nbytes)


class Search:
    def __init__(self, side: int) -> None:
        stars = (cp.random.random((side, side)) < 1 / 550) * cp.float32(2e4)
        self.sky = ndimage.gaussian_filter(stars, STAR_SIGMA) + cp.float32(800)
        self.frames = [cupyx.empty_pinned((side, side), cp.uint16) for _ in range(HISTORY + 1)]
        for frame in self.frames:
            cp.random.poisson(self.sky).astype(cp.uint16).get(out=frame)
        self.slopes = cp.stack(cp.gradient(self.sky)).reshape(2, -1)
        self.solver = cp.linalg.inv(self.slopes @ self.slopes.T) @ self.slopes
        self.history = [self.sky.copy() for _ in range(HISTORY)]
        self.total = self.sky * HISTORY
        self.raw = cp.empty((side, side), cp.uint16)
        self.index = 0

    def step(self) -> Image:
        self.raw.set(self.frames[self.index % len(self.frames)])
        frame = self.raw.astype(cp.float32)
        shift = self.solver @ (frame - self.sky).ravel()
        frame -= (shift @ self.slopes).reshape(frame.shape)
        score = ndimage.gaussian_filter(frame - self.total / HISTORY, STAR_SIGMA)
        self.total += frame - self.history[self.index % HISTORY]
        self.history[self.index % HISTORY] = frame
        self.index += 1
        peaks = (score > THRESHOLD * score.std()) & (score == ndimage.maximum_filter(score, 3))
        return cp.flatnonzero(peaks).get()


def main(sides: list[int]) -> None:
    figures = {side: {**bus(side), "search": per_second(Search(side).step, FRAMES // 4)} for side in sides}
    print(json.dumps({"memory_bandwidth": memory_bandwidth(), "sides": figures}))


if __name__ == "__main__":
    main([int(side) for side in sys.argv[1:]])
