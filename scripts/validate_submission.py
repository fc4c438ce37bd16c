"""Passes an output folder's tracks.tdm and tracks.psv through ccsds-ndm-py and iau-ades.

Prints how many positions each of them read, and fails if either finds fault.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import ccsds_ndm  # type: ignore[import-untyped]


def tdm_positions(path: Path) -> int:
    message = ccsds_ndm.Tdm.from_file(str(path))
    message.validate()
    angles = [angle for segment in message.segments for angle in segment.data.observations]
    return sum(angle.keyword == "ANGLE_1" for angle in angles)


def ades_tool(name: str, *files: Path, folder: str) -> str:
    command = [sys.executable, "-m", f"ades.{name}", *map(str, files)]
    return subprocess.check_output(command, cwd=folder, text=True)


def ades_positions(path: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "tracks.xml")
        ades_tool("psvtoxml", path.resolve(), converted, folder=folder)
        verdict = ades_tool("valsubmit", converted, folder=folder)
        # It exits with 0 whatever it finds.
        if "submit is OK" not in verdict:
            sys.exit(verdict + Path(folder, "valsubmit.file").read_text())
        return len(ElementTree.parse(converted).findall(".//optical"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print(f"tdm {tdm_positions(folder / 'tracks.tdm')}, ades {ades_positions(folder / 'tracks.psv')}")


if __name__ == "__main__":
    main()
