// The page's data, and what follows from it.

const { html, svg } = draw;
const part = (id) => document.getElementById(id);
const report = JSON.parse(part("data").textContent);
const { night } = report;
const tracks = report.tracks.filter(({ samples }) => samples.length > 0);
const tracksOfSequence = new Map(night.sequences.map(({ sequence }) => [sequence, []]));
for (const track of tracks) tracksOfSequence.get(track.sequence)?.push(track);

/** Where a sample, which is a list, keeps each value. */
const [FRAME, SECONDS, FLUX, SNR, X, Y, MAG, MAG_ERROR] = [0, 1, 2, 3, 4, 5, 6, 7];
const BLANK_LEVEL = -128;

const pathOf = ({ samples }) => samples.map((sample) => [sample[X], sample[Y]]);
const speedOf = ({ vx, vy }) => (vx === null ? null : Math.hypot(vx, vy));
const isLoneStreak = ({ method }) => method === "streak";

/** A tile's pixels; null is blank. */
function sigmasOf({ step, levels }) {
  const bytes = Int8Array.from(atob(levels), (byte) => byte.charCodeAt(0));
  return Array.from(bytes, (level) => (level === BLANK_LEVEL ? null : level * step));
}

/** From a track's first point to its last: arcseconds, and degrees from north through east. */
function arcOf({ ends }) {
  if (ends.some(({ ra, dec }) => ra === null || dec === null)) return null;
  const { sin, cos, atan2, hypot } = Math;
  const degree = Math.PI / 180;
  const [from, to, turn] = [ends[0].dec * degree, ends[1].dec * degree, (ends[1].ra - ends[0].ra) * degree];
  const east = cos(to) * sin(turn);
  const north = cos(from) * sin(to) - sin(from) * cos(to) * cos(turn);
  const ahead = sin(from) * sin(to) + cos(from) * cos(to) * cos(turn);
  return {
    arcseconds: (3600 * atan2(hypot(east, north), ahead)) / degree,
    positionAngle: (atan2(east, north) / degree + 360) % 360,
  };
}

/** The track that has a segment nearest to `[x, y]`. `pathOf` gives a track's places. */
function nearestTrack(candidates, pathOf, [x, y]) {
  let [nearest, least] = [undefined, Infinity];
  for (const track of candidates) {
    pathOf(track).forEach(([fromX, fromY], index, path) => {
      const [toX, toY] = path[index + 1] ?? path[index];
      const [dx, dy] = [toX - fromX, toY - fromY];
      const share = Math.min(
        1,
        Math.max(0, ((x - fromX) * dx + (y - fromY) * dy) / (dx * dx + dy * dy) || 0),
      );
      const distance = Math.hypot(fromX + share * dx - x, fromY + share * dy - y);
      if (distance < least) [nearest, least] = [track, distance];
    });
  }
  return nearest;
}
