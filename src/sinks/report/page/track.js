// The chosen track: its stack, its blinking cut-outs, its light curve and its numbers.

const card = (() => {
  const BLINK_MS = 350;
  const { number } = draw;
  /** Shows the blink so many from the one on show. */
  let step = () => {};
  let isBlinking = !matchMedia("(prefers-reduced-motion: reduce)").matches;

  /** What each of its points was measured on. */
  const unitOf = ({ method }) => (method === "stack" ? "sub-stack" : "point");

  function motion(track) {
    const [arc, seconds] = [arcOf(track), track.samples.at(-1)[SECONDS]];
    if (isLoneStreak(track)) {
      return [
        ["Length", words.joined(`${number(track.travel)} px`, arc && words.angle(arc.arcseconds))],
        ["Flux", number(track.samples[0][FLUX])],
      ];
    }
    const inTime = seconds > 0 && words.pixelRate(track.travel / seconds);
    const rows = [["Rate", words.joined(`${number(speedOf(track))} px/frame`, inTime)]];
    if (!arc) return rows;
    const perFrame = `${words.angle(arc.arcseconds / (track.last_frame - track.first_frame))}/frame`;
    const rate = seconds > 0 ? words.angularRate(arc.arcseconds / seconds) : perFrame;
    return [...rows, ["On the sky", `${rate} toward PA ${(track.angle ?? arc.positionAngle).toFixed(1)}°`]];
  }

  /** When and where one of its ends was, in a few lines. */
  function whereabouts(end) {
    const { frame, time, x, y, ra, dec, ra_error, dec_error } = end;
    const error = Math.max(ra_error, dec_error);
    const lines = [
      time && `${words.moment(time, 3)} UTC`,
      ra !== null && dec !== null && words.position(end) + (error ? `  ± ${number(error, 2)}″` : ""),
      `x ${x.toFixed(1)}  y ${y.toFixed(1)} in frame ${frame}`,
    ];
    return lines.filter(Boolean).join("\n");
  }

  /** How well its object's orbit fits it. */
  function fit({ offset, delay, cospar_id }) {
    const timing = Number.isFinite(delay) && `${number(Math.abs(delay), 2)} s ${delay < 0 ? "early" : "late"}`;
    return words.joined(Number.isFinite(offset) && `${words.angle(offset)} off`, timing, cospar_id);
  }

  function facts(track) {
    const { snr, samples, ends, mag, band } = track;
    const each = `${number(draw.median(samples.map((sample) => sample[SNR])))} σ per ${unitOf(track)}`;
    const errors = samples.map((sample) => sample[MAG_ERROR]);
    // Which way a lone streak went is not known.
    const names = isLoneStreak(track) ? ["One end", "Other end"] : ["First", "Last"];
    return [
      ...(track.object ? [["Orbit", fit(track)]] : []),
      ["Significance", words.joined(`${number(snr)} σ`, !isLoneStreak(track) && each)],
      ...(mag === null ? [] : [["Magnitude", draw.magnitude(mag, errors) + (band ? ` in band ${band}` : "")]]),
      ...motion(track),
      ...ends.map((end, index) => [names[index], whereabouts(end)]),
    ];
  }

  function lightCurve({ samples, points, first_frame, ends, mag, band }) {
    const isTimed = samples.every((sample) => sample[SECONDS] !== null) && samples.at(-1)[SECONDS] > 0;
    const inMagnitudes = mag !== null;
    const fluxError = (sample) => Math.abs(sample[FLUX] * sample[MAG_ERROR] * 0.4 * Math.LN10);
    const values = samples.map((sample) => sample[inMagnitudes ? MAG : FLUX] ?? NaN);
    const errors = samples.map((sample) => (inMagnitudes ? sample[MAG_ERROR] : fluxError(sample)));
    const extremes = values.flatMap((value, index) => [value - errors[index], value + errors[index]]);
    const share = samples.length < points && `${samples.length} of ${draw.count(points)}`;
    return draw.plot({
      title: words.joined("Light curve", share),
      frame: samples.map((sample) => sample[FRAME]),
      // Only the ends are labelled.
      time: Object.assign([], { 0: ends[0].time, [samples.length - 1]: ends[1].time }),
      places: samples.map((sample) => (isTimed ? sample[SECONDS] : sample[FRAME] - first_frame)),
      series: [{ values, errors }],
      ...(inMagnitudes
        ? { scaleTo: extremes, isInverted: true, digits: 4, decimals: 3, unit: `mag (${band})` }
        : { scaleTo: [0, ...extremes] }),
      showsMedian: true,
    });
  }

  const titled = (title, picture) => html("figure", {}, html("figcaption", {}, html("h3", {}, title)), picture);

  const sighted = (attributes, ...children) => html("div", { class: "sights", ...attributes }, ...children);

  /** A star on the scale of the track's cut-outs, if its sequence shows one. */
  function star({ sequence, reduction = 1 }) {
    const tile = sequenceOf({ sequence })?.picture?.star;
    if (!tile) return "";
    const cutout = draw.cutout(sigmasOf(tile), "A star of this field, on the same scale");
    cutout.style.scale = 1 / reduction;
    return titled("Star", html("div", { id: "star" }, cutout));
  }

  function wholeTrail({ trail }) {
    if (!trail) return "";
    const [src, alt] = [`data:image/jpeg;base64,${trail.jpeg}`, "Its whole trail, turned to run from left to right"];
    const picture = html("img", { src, alt, title: alt, width: trail.width, height: trail.height });
    return html("div", { id: "trail" }, titled("Whole trail", picture));
  }

  /** The stack, the blinking cut-out and the strip. `onBlink` hears which sample is on show. */
  function pictures(track, onBlink) {
    const { stack, blinks, samples } = track;
    if (!stack) return [html("p", { class: "empty" }, "No cut-outs of this track were kept")];
    const slots = blinks.map(([frame]) => samples.findIndex((sample) => sample[FRAME] === frame));
    const snrs = slots.map((slot) => samples[slot]?.[SNR]);
    const images = blinks.map(([, tile], index) => draw.smoothed(sigmasOf(tile), snrs[index]));
    // One scale for all, so that a flash shows as one.
    const brightest = draw.median(images.map((sigmas) => Math.max(...sigmas)));
    const cutout = (index) => draw.cutout(images[index], `Frame ${blinks[index][0]}`, brightest);
    const buttons = blinks.map((_, index) => html("button", { type: "button", tabindex: -1 }, cutout(index)));
    const [screen, note] = [sighted({ id: "blink" }), html("span")];
    let current = 0;
    step = (steps) => {
      current = (current + steps + blinks.length) % blinks.length;
      const [frame] = blinks[current];
      screen.replaceChildren(cutout(current));
      const when = `${track.method === "stack" ? "near frame" : "frame"} ${frame}`;
      note.textContent = words.joined(when, `${number(snrs[current], 2)} σ`);
      buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === current));
      if (slots[current] >= 0) onBlink(slots[current]);
    };
    buttons.forEach((button, index) => button.addEventListener("click", () => stepAndHold(index - current)));
    screen.addEventListener("click", toggleBlinking);
    const stacked = titled("Stack", sighted({}, draw.cutout(sigmasOf(stack), "Its points, added up")));
    return [
      html("div", { class: "cutouts" }, star(track), stacked, titled("Blink", screen)),
      html("p", { id: "blinked" }, note),
      html("div", { class: "strip" }, ...buttons),
      wholeTrail(track),
    ];
  }

  /** `judge` hears of a verdict. */
  function show(track, judge) {
    const verdictButton = (verdict, label) => {
      const button = html("button", { type: "button", class: verdict }, label);
      // The second click of a double one would fall on the next track.
      button.addEventListener("click", ({ detail }) => detail <= 1 && judge(verdict));
      return button;
    };
    const title = "A designation, such as 5945, 2024 YR4 or 25544, under which it is exported";
    const name = html("input", { id: "name", placeholder: "Name", title, maxlength: 80, autocomplete: "off" });
    name.addEventListener("input", () => verdicts.rename(track, name.value));
    const identity = draw.identity(track) || "Not identified";
    const kind = isLoneStreak(track) ? "lone streak" : words.several(track.points, unitOf(track));
    const seconds = track.samples.at(-1)[SECONDS];
    const curve = isLoneStreak(track) ? undefined : lightCurve(track);
    step = () => {};
    const onBlink = (sample) => {
      field.point(track.samples[sample]);
      if (curve && !curve.querySelector("svg:hover")) curve.read(sample);
    };
    part("track").replaceChildren(
      html(
        "div",
        { class: "bar" },
        html("h2", {}, `#${track.track}`),
        html("span", {}, kind, seconds > 0 && curve ? ` in ${words.duration(seconds)}` : ""),
        verdictButton("keep", "Keep"),
        verdictButton("reject", "Reject"),
      ),
      html("div", { class: "naming" }, html("p", { class: "identity", title: identity }, identity), name),
      ...pictures(track, onBlink),
      curve ?? "",
      html("dl", {}, ...draw.facts(facts(track))),
    );
    step(0);
    showVerdict(track);
  }

  /** Leaves a name alone while it is being typed. */
  function showVerdict(track) {
    for (const button of part("track").querySelectorAll(".bar button")) {
      button.setAttribute("aria-pressed", verdicts.of(track) === button.className);
    }
    if (document.activeElement !== part("name")) part("name").value = verdicts.nameOf(track);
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
  return { show, showVerdict, clear, toggleBlinking, stepAndHold };
})();
