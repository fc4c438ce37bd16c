// Which tracks the reader has kept or rejected. The browser remembers, if it may.

const verdicts = (() => {
  const place = `skysift ${location.pathname}`;
  // A track's number may go to another when a night is carried on or run again.
  const keyOf = ({ track, ends: [{ frame, time, x, y }] }) => [track, frame, time, x, y].join();
  const keys = new Map(tracks.map((track) => [track, keyOf(track)]));
  let given = {};
  try {
    given = JSON.parse(localStorage.getItem(place)) ?? {};
  } catch {
    // Then they last as long as the page is open.
  }

  /** "keep", "reject" or nothing. */
  const of = (track) => given[keys.get(track)];
  const judged = () => tracks.filter(of);

  /** Gives a verdict, or takes back the same one. */
  function toggle(track, verdict) {
    given[keys.get(track)] = of(track) === verdict ? undefined : verdict;
    try {
      localStorage.setItem(place, JSON.stringify(given));
    } catch {
      // As above.
    }
  }

  const table = () =>
    `track,verdict\n${judged()
      .map((track) => `${track.track},${of(track)}\n`)
      .join("")}`;

  function save() {
    const href = URL.createObjectURL(new Blob([table()], { type: "text/csv" }));
    html("a", { href, download: "review.csv" }).click();
  }

  return { of, judged, toggle, save };
})();
