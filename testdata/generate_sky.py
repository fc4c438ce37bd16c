"""Writes what Astropy makes of random WCS headers and of fixed cameras, for the tests to compare with.

    pip install astropy
    python testdata/generate_sky.py testdata/sky.json

With --count N it writes more of them, and with --real FOLDER those of the FITS files there too. To test on
such a file, name it in SKYSIFT_SKY and run `cargo test --lib astropy -- --nocapture`.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.coordinates import FK5, AltAz, EarthLocation, SkyCoord, get_sun
from astropy.io import fits
from astropy.time import Time
from astropy.utils import iers
from astropy.wcs import WCS

Cards = dict[str, Any]

RANDOM = np.random.default_rng(1)
SIDE = 2000
CENTRES = [(0.0, 0.0), (359.9999, -0.3), (12.0, 90.0), (200.0, -90.0), (77.0, 89.99), (0.0001, -89.95)]
FORMS = ["CD", "PC", "CROTA"]
DISTORTIONS = ["TAN", "TAN-SIP", "TPV", "TAN with PV"]


def small(size: float) -> float:
    return float(f"{RANDOM.normal(0, size):.3e}")


def linear(form: str, scale: float, dec_axis: int) -> Cards:
    """Degrees per pixel in one of the three forms: turned, skewed and perhaps mirrored."""
    angle = RANDOM.uniform(-np.pi, np.pi)
    steps = np.array([RANDOM.choice([-1, 1]), RANDOM.uniform(0.9, 1.1)]) * scale
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    turn += RANDOM.normal(0, 0.02, (2, 2))
    matrix = turn * steps if form == "CD" else turn
    elements = {f"{form}{row + 1}_{column + 1}": value for (row, column), value in np.ndenumerate(matrix)}
    if form == "CD":
        return elements
    rest = elements if form == "PC" else {f"CROTA{dec_axis}": np.degrees(angle)}
    return {"CDELT1": steps[0], "CDELT2": steps[1], **rest}


def sip() -> Cards:
    order = int(RANDOM.integers(2, 6))
    powers = [(p, q) for p in range(order + 1) for q in range(order + 1 - p)]
    terms = {f"{letter}_{p}_{q}": small(3 / SIDE ** (p + q)) for letter in "AB" for p, q in powers}
    return {"A_ORDER": order, "B_ORDER": order, **terms}


def tpv(field: float) -> Cards:
    degrees = [degree for degree in range(8) for _ in range(degree + 1 + degree % 2)]
    kept = list(enumerate(degrees))[: RANDOM.choice([7, 12, 24, 40])]
    return {
        f"PV{axis}_{index}": (index == 1) + small(1e-3 * field ** (1 - degree))
        for axis in (1, 2)
        for index, degree in kept
    }


def random_header(number: int) -> Cards:
    """Any twelve in a row have each form with each distortion."""
    form, distortion = FORMS[number % 3], DISTORTIONS[number % 4]
    anywhere = (RANDOM.uniform(0, 360), np.degrees(np.arcsin(RANDOM.uniform(-1, 1))))
    ra, dec = CENTRES[number // 2 % len(CENTRES)] if RANDOM.random() < 0.5 else anywhere
    ra_axis, dec_axis = (2, 1) if number % 5 == 0 and "PV" not in distortion else (1, 2)
    scale, code = 10 ** RANDOM.uniform(-1, 2) / 3600, distortion.split()[0]
    cards: Cards = {f"CTYPE{ra_axis}": f"RA---{code}", f"CTYPE{dec_axis}": f"DEC--{code}"}
    cards |= {f"CRVAL{ra_axis}": ra, f"CRVAL{dec_axis}": dec}
    cards |= {f"CRPIX{axis}": RANDOM.uniform(0, SIDE) for axis in (1, 2)}
    cards |= linear(form, scale, dec_axis)
    # Astropy applies TPV before CDELT.
    field = scale * SIDE if form == "CD" else SIDE
    cards |= sip() if "SIP" in distortion else tpv(field) if "PV" in distortion else {}
    if number % 7 == 1:
        cards["LONPOLE"] = RANDOM.uniform(0, 360)
    if number % 11 == 2:
        cards["EQUINOX"] = RANDOM.uniform(1985, 2050)
    return cards


def looked_at(header: fits.Header, width: int, height: int) -> list[list[float]]:
    """x, y, RA and Dec at two corners and between them. FK5 is taken to J2000, and no further."""
    x, y = np.array([[0, 0], [width - 1, height - 1], RANDOM.uniform(0, [width, height]).round(3)]).T
    sky = WCS(header, naxis=2).pixel_to_world(x, y)
    if sky.frame.name == "fk5":
        sky = sky.transform_to(FK5(equinox="J2000"), merge_attributes=False)
    return [list(row) for row in np.array([x, y, sky.ra.deg, sky.dec.deg]).T.round(10)]


def made(count: int) -> Iterator[Cards]:
    for number in range(count):
        cards = random_header(number)
        cards = {
            key: value if isinstance(value, str) else float(f"{value:.12g}") for key, value in cards.items()
        }
        cards |= {key: int(value) for key, value in cards.items() if key.endswith("ORDER")}
        # Astropy takes no numbers in quotes.
        quote = "'" if number % 9 == 3 else ""
        lines = [
            f"{key:<8}= '{value}'" if isinstance(value, str) else f"{key:<8}= {quote}{value}{quote}"
            for key, value in cards.items()
        ]
        yield {"cards": lines, "points": looked_at(fits.Header(cards), SIDE, SIDE)}


def real(folder: Path) -> Iterator[Cards]:
    for path in sorted(folder.resolve().rglob("*.fit*")):
        for hdu, unit in enumerate(fits.open(path)):
            header = unit.header
            if header.get("CTYPE1", "").startswith("RA---T") and "AMDX1" not in header:
                for key in header["CR*"] + header["CD?_?"] + header["PV*"]:
                    if key != "CREATOR":
                        header[key] = float(header[key])
                points = looked_at(header, header["NAXIS1"], header["NAXIS2"])
                yield {"file": str(path), "hdu": hdu, "points": points}


def fixed_cameras(count: int) -> Iterator[Cards]:
    """What a camera looks at, then and up to eight hours later. The Sun is down at both times."""
    while count > 0:
        site = EarthLocation.from_geodetic(RANDOM.uniform(-180, 180), RANDOM.uniform(-70, 70))
        then = Time(int(RANDOM.uniform(1.55e9, 1.7e9)), format="unix")
        times = [then, then + int(RANDOM.uniform(0, 8 * 3600)) * units.s]
        frames = [AltAz(obstime=time, location=site) for time in times]
        if any(get_sun(frame.obstime).transform_to(frame).alt.deg > -6 for frame in frames):
            continue
        azimuth, altitude = RANDOM.uniform([0, 20], [360, 90]) * units.deg
        stars = [SkyCoord(az=azimuth, alt=altitude, frame=frame).icrs for frame in frames]
        yield {"times": [f"{time.isot}Z" for time in times], "stars": [[s.ra.deg, s.dec.deg] for s in stars]}
        count -= 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--count", type=int, default=36)
    parser.add_argument("--real", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    iers.conf.auto_download = False
    groups = {
        "headers": list(made(arguments.count)),
        "files": list(real(arguments.real)) if arguments.real else [],
        "cameras": list(fixed_cameras(max(12, arguments.count // 10))),
    }
    rows = {name: ",\n".join(json.dumps(case) for case in cases) for name, cases in groups.items()}
    arguments.output.write_text(
        "{" + ",\n".join(f'"{name}": [\n{text}]' for name, text in rows.items()) + "}\n"
    )


if __name__ == "__main__":
    main()
