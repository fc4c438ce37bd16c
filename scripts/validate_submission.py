"""Passes an output folder's tracks.tdm and tracks.psv through ccsds-ndm-py and iau-ades.

Prints how many positions each of them read, and fails if either finds fault.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import ccsds_ndm


def tdm_positions(path: Path) -> int:
    message = ccsds_ndm.Tdm.from_file(str(path))
    message.validate()
    return sum(angle.keyword == "ANGLE_1" for segment in message.segments for angle in segment.data.observations)


def ades_positions(path: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "tracks.xml")
        for tool, *arguments in [["psvtoxml", path.resolve(), converted], ["valsubmit", converted]]:
            command = [sys.executable, "-m", f"ades.{tool}", *map(str, arguments)]
            verdict = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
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
