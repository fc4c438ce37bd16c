"""A simpler search than `satellites`, written for speed with OpenCV.

Usage: cpu.py FRAMES OUTPUT.csv

It registers the middle of each frame, subtracts the running mean of the aligned frames, and lists the peaks
of a matched filter. It knows nothing of hot pixels, seeing, cloud, streaks or tracks.
It prints its frames a second, not counting Python's start.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from astropy.io import fits

Image = Any

HISTORY = 24
WINDOW = 256
STAR_SIGMA = 1.25
THRESHOLD = 4.5
SIGMA_PER_MEDIAN_DEVIATION = 1.4826


def middle(frame: Image) -> Image:
    """The window that is registered, without its hot pixels."""
    top, left = (max(length - WINDOW, 0) // 2 for length in frame.shape)
    return cv2.medianBlur(frame[top : top + WINDOW, left : left + WINDOW], 3)


def translate(image: Image, dx: float, dy: float) -> Image:
    """Moves an image by less than a few pixels, with a Lanczos kernel."""
    distances = np.arange(-3, 4) + np.array([[dx], [dy]])
    taps = np.sinc(distances) * np.sinc(distances / 3) * (abs(distances) < 3)
    taps = (taps / taps.sum(axis=1, keepdims=True)).astype(np.float32)
    return cv2.sepFilter2D(image, cv2.CV_32F, taps[0], taps[1])


def peaks(residual: Image) -> list[tuple[int, int]]:
    score = cv2.GaussianBlur(residual, (7, 7), STAR_SIGMA)
    sample = score[::16, ::16]
    level = np.median(sample)
    bar = level + THRESHOLD * SIGMA_PER_MEDIAN_DEVIATION * np.median(abs(sample - level))
    blobs, _ = cv2.findContours((score > bar).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    boxes = map(cv2.boundingRect, blobs)
    return [(left + width // 2, top + height // 2) for left, top, width, height in boxes]


def main(frames: Path, output: Path) -> None:
    paths, started = sorted(frames.iterdir()), time.perf_counter()
    reference = middle(fits.getdata(paths[0]).astype(np.float32))
    history: deque[Image] = deque()
    total: Image = 0
    with output.open("w") as table:
        for index, path in enumerate(paths):
            frame = fits.getdata(path).astype(np.float32)
            (dx, dy), _ = cv2.phaseCorrelate(reference, middle(frame))
            aligned = translate(frame, -dx, -dy)
            if history:
                residual = cv2.scaleAdd(total, -1 / len(history), aligned)
                table.writelines(f"{index},{x},{y}\n" for x, y in peaks(residual))
            history.append(aligned)
            total += aligned
            if len(history) > HISTORY:
                total -= history.popleft()
    print(len(paths) / (time.perf_counter() - started))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
