// The chosen track: its stack, its blinking cut-outs, its light curve and its numbers.

const card = (() => {
  const BLINK_MS = 350;
  const METHODS = { link: "linked", streak: "lone streak", stack: "found by stacking" };
  const { number } = draw;
  /** Shows the blink so many from the one on show. */
  let step = () => {};
  let isBlinking = !matchMedia("(prefers-reduced-motion: reduce)").matches;

  function motion(track) {
    const [arc, seconds] = [arcOf(track), track.samples.at(-1)[SECONDS]];
    if (isLoneStreak(track)) {
      return [["Length", words.joined(`${number(track.travel)} px`, arc && words.angle(arc.arcseconds))]];
    }
    const perSecond = seconds > 0 && `${number(track.travel / seconds)} px/s`;
    const rows = [["Rate", words.joined(`${number(speedOf(track))} px/frame`, perSecond)]];
    if (!arc) return rows;
    const perFrame = `${words.angle(arc.arcseconds / (track.last_frame - track.first_frame))}/frame`;
    const rate = seconds > 0 ? words.angularRate(arc.arcseconds / seconds) : perFrame;
    return [...rows, ["On the sky", `${rate} toward PA ${arc.positionAngle.toFixed(1)}°`]];
  }

  function facts(track) {
    const [first, last] = track.ends;
    const seconds = track.samples.at(-1)[SECONDS];
    const frames = `${track.first_frame === track.last_frame ? "frame" : "frames"} ${words.range(track.first_frame, track.last_frame)}`;
    const each = `${number(draw.median(track.samples.map((sample) => sample[SNR])))} σ a point`;
    const place = ({ x, y }) => `${x.toFixed(1)}, ${y.toFixed(1)}`;
    const positions = track.ends.filter(({ ra }) => ra !== null).map(words.position);
    return [
      ["Significance", words.joined(`${number(track.snr)} σ`, !isLoneStreak(track) && each)],
      ...motion(track),
      ["Seen in", words.joined(frames, seconds > 0 && words.duration(seconds))],
      ...(first.time ? [["From", `${words.moment(first.time, 3)} UTC`]] : []),
      ["x, y", `${place(first)} ${isLoneStreak(track) ? "and" : "→"} ${place(last)}`],
      ...(positions.length ? [["RA, Dec", positions.join("\n")]] : []),
    ];
  }

  function lightCurve({ samples, points, first_frame }) {
    const isTimed = samples.every((sample) => sample[SECONDS] !== null) && samples.at(-1)[SECONDS] > 0;
    const values = samples.map((sample) => sample[FLUX]);
    return draw.plot({
      title: samples.length < points ? `Flux · ${samples.length} of ${draw.count(points)} points` : "Flux",
      frame: samples.map((sample) => sample[FRAME]),
      time: [],
      places: samples.map((sample) => (isTimed ? sample[SECONDS] : sample[FRAME] - first_frame)),
      series: [{ values }],
      scaleTo: [0, ...values],
      showsMedian: true,
    });
  }

  const titled = (title, note, picture) =>
    html("figure", {}, html("figcaption", {}, html("h3", {}, title), note), picture);

  /** The stack, the blinking cut-out and the strip. `onBlink` hears which sample is on show. */
  function pictures({ stack, blinks, samples }, onBlink) {
    if (!stack) return [html("p", { class: "empty" }, "No cut-outs of this track were kept")];
    const images = blinks.map(([, tile]) => draw.smoothed(sigmasOf(tile)));
    // One scale for all, so that a flash shows as one.
    const brightest = draw.median(images.map((sigmas) => Math.max(...sigmas)));
    const cutout = (index) => draw.cutout(images[index], `Frame ${blinks[index][0]}`, brightest);
    const buttons = blinks.map((_, index) => html("button", { type: "button", tabindex: -1 }, cutout(index)));
    const [screen, note] = [html("div", { id: "blink" }), html("span")];
    let current = 0;
    step = (steps) => {
      current = (current + steps + blinks.length) % blinks.length;
      const [frame] = blinks[current];
      const sample = samples.findIndex((sample) => sample[FRAME] === frame);
      screen.replaceChildren(cutout(current));
      note.textContent = words.joined(`frame ${frame}`, `${number(samples[sample]?.[SNR], 2)} σ`);
      buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === current));
      if (sample >= 0) onBlink(sample);
    };
    buttons.forEach((button, index) => button.addEventListener("click", () => stepAndHold(index - current)));
    screen.addEventListener("click", toggleBlinking);
    const stacked = titled("Stack", "", draw.cutout(sigmasOf(stack), "Its points, added up"));
    return [
      html("div", { class: "pair" }, stacked, titled("Blink", note, screen)),
      html("div", { class: "strip" }, ...buttons),
    ];
  }

  /** `judge` hears of a verdict. */
  function show(track, judge) {
    const verdictButton = (verdict, label) => {
      const attributes = { type: "button", class: verdict, "aria-pressed": verdicts.of(track) === verdict };
      const button = html("button", attributes, label);
      button.addEventListener("click", () => judge(verdict));
      return button;
    };
    const kind = words.joined(
      METHODS[track.method] ?? track.method,
      !isLoneStreak(track) && words.several(track.points, "point"),
    );
    const curve = lightCurve(track);
    step = () => {};
    const onBlink = (sample) => {
      field.point(track.samples[sample]);
      if (!curve.querySelector("svg:hover")) curve.read(sample);
    };
    part("track").replaceChildren(
      html(
        "div",
        { class: "bar" },
        html("h2", {}, `#${track.track}`),
        html("span", {}, kind),
        verdictButton("keep", "Keep"),
        verdictButton("reject", "Reject"),
      ),
      ...pictures(track, onBlink),
      curve,
      html("dl", {}, ...draw.facts(facts(track))),
    );
    step(0);
  }

  function toggleBlinking() {
    isBlinking = !isBlinking;
  }

  function stepAndHold(steps) {
    isBlinking = false;
    step(steps);
  }

  /** For a sequence with no tracks. */
  function clear() {
    step = () => {};
    part("track").replaceChildren(html("p", { class: "empty" }, "This sequence has no tracks"));
  }

  setInterval(() => isBlinking && !document.hidden && step(1), BLINK_MS);
  return { show, clear, toggleBlinking, stepAndHold };
})();
