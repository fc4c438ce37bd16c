"""Shift-and-add in NumPy, over the windows and velocities that `faint` searches.

Usage: stack.py FRAMES

Prints the seconds that the sums alone took. The frames are neither aligned nor whitened.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

Image = Any

WINDOW = 32
MAX_SPEED = 2.0
# From one velocity to the next, in pixels over a window.
STEP = 8 / 3
REACH = int(MAX_SPEED * WINDOW / STEP)
MARGIN = int(MAX_SPEED * WINDOW / 2) + 1


def velocities() -> Image:
    """Those within a disc, in pixels per frame."""
    steps = np.mgrid[-REACH : REACH + 1, -REACH : REACH + 1].reshape(2, -1).T
    return steps[np.hypot(*steps.T) <= REACH] * STEP / WINDOW


def best_sums(window: Image) -> Image:
    """For each pixel, the highest sum along any velocity."""
    count, height, width = window.shape
    padded = np.pad(window, ((0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)))
    times = np.arange(count) - (count - 1) / 2
    best, total = np.full_like(window[0], -np.inf), np.empty_like(window[0])
    for velocity in velocities():
        total.fill(0)
        corners = np.rint(np.outer(times, velocity)).astype(int) + MARGIN
        for frame, (left, top) in zip(padded, corners, strict=True):
            total += frame[top : top + height, left : left + width]
        np.maximum(best, total, out=best)
    return best


def main(folder: Path) -> None:
    """Sums every window of a folder's FITS files."""
    frames = np.array([fits.getdata(path) for path in sorted(folder.glob("*.fits"))], np.float32)
    start = time.perf_counter()
    for first in range(0, len(frames) - WINDOW // 2, WINDOW // 2):
        best_sums(frames[first : first + WINDOW])
    print(f"{time.perf_counter() - start:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
