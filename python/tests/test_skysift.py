"""Tests of the installed wheel: `make test-wheel`."""

import csv
import datetime
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import threading
import unittest
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import skysift

COMMAND = Path(sys.executable).with_name("skysift")
START = np.datetime64("2026-03-01T21:14:05", "us")
HEADER = """CTYPE1  = 'RA---TAN'\nCTYPE2  = 'DEC--TAN'\nCRVAL1  = 30\nCRVAL2  = 10
CRPIX1  = 1\nCRPIX2  = 1\nCD1_1   = 0.001\nCD2_2   = 0.001"""


def night(count: int = 24) -> NDArray[np.uint16]:
    """Stars, noise, and a mover that starts at column 20 of row 30 and goes 3 columns in each frame."""
    random = np.random.default_rng(1)
    rows, columns = np.mgrid[:112, :128]

    def spot(x: float, y: float) -> Any:
        return np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 4)

    stars = sum(random.uniform(30, 120) * spot(*random.uniform(8, 104, 2)) for _ in range(25))
    movers = np.array([40 * spot(20 + 3 * frame, 30) for frame in range(count)])
    return np.asarray(random.normal(50 + stars + movers, 3)).astype(np.uint16)


def command(*arguments: object, status: int = 0) -> str:
    done = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout


def assert_same(one: NDArray[np.void], other: NDArray[np.void]) -> None:
    for name in one.dtype.names or ():
        np.testing.assert_array_equal(one[name], other[name], name)


class Module(unittest.TestCase):
    def test_the_tables_are_those_of_the_command(self) -> None:
        options = {"whiten.history": 12, "source.start": f"{START}Z", "source.interval": 0.5}
        flags = [f"--set={key}={value}" for key, value in options.items()]
        for dtype in ["u1", ">u2", "i4", "f8"]:
            frames = night().astype(dtype)
            result = skysift.search(frames, "satellites", device="cpu", options=options)
            self.assertAlmostEqual(result.tracks["vx"].item(), 3, delta=0.05)
            with tempfile.TemporaryDirectory() as folder:
                np.save(f"{folder}/night.npy", frames)
                paths = ["--input", f"{folder}/night.npy", "--output", f"{folder}/out"]
                command("run", "satellites", "--device", "cpu", *paths, *flags)
                for table in fields(result):
                    self.assert_written(getattr(result, table.name), Path(folder, "out", f"{table.name}.csv"))

    def assert_written(self, table: NDArray[np.void], path: Path) -> None:
        header, *rows = csv.reader(path.read_text().splitlines())
        self.assertEqual(tuple(header), table.dtype.names)
        for column, name in enumerate(header):
            empty = {"f": "nan", "M": "NaT"}.get(table[name].dtype.kind, "")
            cells = np.array([row[column].removesuffix("Z") or empty for row in rows], table[name].dtype)
            if name != "source":
                np.testing.assert_array_equal(table[name], cells, f"{name} of {path.name}")

    def test_a_camera_may_reuse_its_buffer_and_take_rows_as_they_come(self) -> None:
        frames, running, parts = night(), skysift.Search(), []
        buffer = np.empty_like(frames[0], order="F")
        for frame in frames:
            buffer[:] = frame
            running.push(buffer)
            parts.append(running.take())
            self.assertRaises(ValueError, running.push, frame[0])
        self.assertGreater(sum(len(part.frames) for part in parts), 0)
        parts.append(running.finish())
        whole = skysift.search(iter(frames))
        for table in ["frames", "points"]:
            assert_same(np.concatenate([getattr(part, table) for part in parts]), getattr(whole, table))
        self.assertRaisesRegex(RuntimeError, "finished", running.push, frames[0])

    def test_times_of_every_kind_and_a_wcs_date_and_place_the_points(self) -> None:
        times = START + np.arange(24) * np.timedelta64(2, "s")
        zone = datetime.timezone(datetime.timedelta(hours=2))
        zoned = [time.replace(tzinfo=datetime.timezone.utc).astimezone(zone) for time in times.tolist()]
        kinds: list[Any] = [
            times,
            zoned,
            [f"{time}Z" for time in times],
            [time.timestamp() for time in zoned],
        ]
        for given in kinds:
            result = skysift.search(night(), times=given, exposure=1.0, wcs=HEADER)
            np.testing.assert_array_equal(result.frames["time"], times + np.timedelta64(500, "ms"))
            np.testing.assert_allclose(result.points["dec"], 10.03, atol=0.001)

    def test_masked_pixels_are_blank(self) -> None:
        frames = np.ma.masked_array(night())
        frames[:, 20:40] = np.ma.masked
        self.assertEqual(len(skysift.search(frames).tracks), 0)

    def test_mistakes_raise_ordinary_exceptions(self) -> None:
        frames = night(4)
        mistakes: list[tuple[type[Exception], str, dict[str, Any]]] = [
            (ValueError, "whiten", {"options": {"whiten.histroy": 3}}),
            (ValueError, "satelites", {"pipeline": "satelites"}),
            (ValueError, "cuda:N", {"device": "gpu"}),
            (RuntimeError, "cuda:99", {"device": "cuda:99"}),
            (ValueError, "rows and columns", {"frames": frames[0]}),
            (ValueError, "no pixels", {"frames": frames[:, :0]}),
            (TypeError, "real numbers", {"frames": frames.astype(complex)}),
            (TypeError, "skysift run", {"frames": "frames/"}),
            (ValueError, "4 frames and 1 times", {"times": [START]}),
            (ValueError, "Julian date", {"times": 61100.5 + np.arange(4)}),
            (ValueError, "exposure", {"exposure": -1}),
            (ValueError, "no WCS", {"wcs": "SIMPLE  = T"}),
        ]
        for kind, cause, arguments in mistakes:
            self.assertRaisesRegex(kind, cause, skysift.search, **({"frames": frames} | arguments))

    def test_warnings_go_to_logging(self) -> None:
        with self.assertLogs("skysift", "WARNING") as logged:
            skysift.search(np.random.default_rng(1).normal(100, 3, (10, 64, 64)))
        self.assertIn("show no star", "".join(logged.output))

    def test_another_thread_runs_and_ctrl_c_is_obeyed_while_a_call_waits(self) -> None:
        frames = np.random.default_rng(1).normal(100, 3, (3, 512, 512)).astype("f4")
        running = skysift.Search("whiten", device="cpu", threads=1)
        for frame in frames:
            running.push(frame)
        is_waiting = threading.Event()

        def interrupt() -> None:
            is_waiting.wait()
            os.kill(os.getpid(), signal.SIGINT)

        # With so long an interval, the other thread gets the GIL only if a call gives it up.
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1000)
        threading.Thread(target=interrupt).start()

        def endless() -> Iterator[NDArray[Any]]:
            is_waiting.set()
            for _ in range(1000):
                yield from frames

        with self.assertRaises(KeyboardInterrupt):
            for frame in endless():
                running.push(frame)
        self.assertGreaterEqual(len(running.finish().frames), 3)

    def test_ctrl_c_is_obeyed_at_any_moment_of_a_push(self) -> None:
        self.addCleanup(
            signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, signal.default_int_handler)
        )
        running = skysift.Search("whiten", device="cpu", threads=1)
        frame = np.zeros((32, 32), "f4")
        running.push(frame)
        for microseconds in range(1, 200):
            with self.assertRaises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                running.push(frame)
                threading.Event().wait(10)


class Command(unittest.TestCase):
    def test_it_has_the_modules_version_and_the_usual_statuses(self) -> None:
        self.assertEqual(command("--version"), f"skysift {skysift.__version__}\n")
        self.assertEqual(importlib.metadata.version("skysift"), skysift.__version__)
        command("check", "no-such-pipeline", status=2)

    def test_slurm_runs_the_script_and_ctrl_c_stops_a_daemon(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            frames = Path(folder, "frames")
            frames.mkdir()
            np.save(frames / "night.npy", night())
            paths = ["satellites", "--input", str(frames), "--output", f"{folder}/out"]
            self.assertIn(f"exec {COMMAND} batch", command("batch", *paths, "--slurm", 2, "--dry-run"))
            with subprocess.Popen([COMMAND, "daemon", *paths], stderr=subprocess.PIPE, text=True) as daemon:
                assert daemon.stderr
                next(line for line in daemon.stderr if "following" in line)
                daemon.send_signal(signal.SIGINT)
                self.assertNotIn("Traceback", daemon.communicate(timeout=60)[1])
            self.assertIn(daemon.returncode, [0, 130])
