// The night as a whole: its headline, its timeline and its conditions.

const overview = (() => {
  const FWHM_PER_SIGMA = 2.355;
  const { count, clock } = draw;
  const { extent, spans, statuses, starless = 0, last_spell, band } = night;
  const [dx, dy, sky, noise, sigma, limits] = Array.from(Array(6).keys(), (slot) =>
    spans.map(({ means }) => means[slot]),
  );
  /** The magnitude of 5 sigma in one frame, if any frame has a zero point. */
  const limit = draw.median(limits);
  const hasLimit = limit !== undefined;
  const sawStars = statuses.ok > starless;
  /** An interrupted run may have been resumed since, and a daemon may only be waiting for its camera. */
  const STATES = { running: "The night so far", interrupted: "Not finished" };
  const LIMIT_NOTE = "A point of 5 σ in one frame, as the night's median. Stacking goes deeper.";
  const lit = svg("path", { class: "lit" });
  /** By significance, from 0 for the highest. Tracks that are alike get a height each on the timeline. */
  const ranks = new Map(
    [...tracks].sort((one, other) => other.snr - one.snr).map((one, rank) => [one, rank]),
  );

  /** An empty sky and an unseen one must not look alike. */
  function headline() {
    if (!extent) return "No frames";
    if (!statuses.ok) return "No frame could be searched";
    const { track_count, why_no_track } = report;
    const caveat = sawStars ? "" : ", and no star was seen";
    if (track_count === null) return words.several(extent.frames, "frame") + caveat;
    if (track_count) return words.several(track_count, "track") + caveat;
    return (why_no_track ? "No track was possible" : isRunning ? "No track has closed yet" : "No tracks") + caveat;
  }

  /** What the night ends in, unless that is a clear sky or the whole of it. */
  function ending() {
    if (!last_spell || last_spell.frames === extent.frames) return "";
    const { frames, status } = last_spell;
    return `the last ${frames === 1 ? "frame is" : `${count(frames)} frames are`} ${status}`;
  }

  /** A batch's sequence or a daemon's night goes by its folder, and any other by its date or its first file. */
  function nightName() {
    const date = extent?.start?.slice(0, 10);
    if (/^\d{4}-\d\d-\d\d$/.test(report.name)) return `Night of ${report.name}`;
    return report.name ?? date ?? night.sequences[0]?.source ?? "";
  }

  function showSummary() {
    const { title, pipeline, track_count, speeds, stacked_speed, why_no_track, version } = report;
    const when =
      extent && (extent.start ? words.period(extent.start, extent.end) : "The frames have no times");
    const left = track_count > tracks.length && `the ${count(tracks.length)} most significant are shown`;
    document.title = words.joined(headline(), title, nightName(), "skysift");
    document.body.classList.toggle("unsearched", !sawStars || Boolean(why_no_track));
    document.body.classList.toggle("trackless", tracks.length === 0);
    part("subject").append(...[nightName(), title].filter(Boolean).map((text) => html("b", {}, text)), pipeline);
    if (report.index) Object.assign(part("index"), { href: report.index, hidden: false });
    part("title").textContent = headline();
    const notes = [STATES[report.state], when, extent && words.length(extent), ending(), why_no_track ?? left];
    part("detail").textContent = words.joined(...notes);
    const mishaps = Object.entries({ ...statuses, starless }).filter(
      ([word, frames]) => word !== "ok" && frames > 0,
    );
    part("counts").append(
      ...draw.facts([
        ["frames", count(extent?.frames ?? 0)],
        ["searched", count(statuses.ok ?? 0)],
        ...mishaps.map(([word, frames]) => [word, count(frames)]),
        ["sequences", count(night.sequence_count)],
        ...(hasLimit ? [["limiting mag", html("span", { title: LIMIT_NOTE }, `${limit.toFixed(1)} ${band}`)]] : []),
      ]),
    );
    const between = (ends) => `${ends.map((speed) => Number(speed.toPrecision(3))).join(" to ")} px/frame`;
    const about = [
      speeds && ["speeds searched", between(speeds)],
      stacked_speed && ["stacked up to", between([stacked_speed])],
      ["version", version],
    ];
    part("about").append(...draw.facts(about.filter(Boolean)));
  }

  /** A track's two ends on the timeline, which is 100 by 100. */
  function barOf(track) {
    const y = 4 + (92 * (ranks.get(track) + 0.5)) / tracks.length;
    return [track.first_frame, track.last_frame + 1].map((frame) => [across(frame), y]);
  }
  const across = (frame) =>
    (100 * (frame - extent.first_frame)) / (extent.last_frame + 1 - extent.first_frame);
  const stroke = (track) =>
    `M${barOf(track)
      .map((end) => end.map((part) => part.toFixed(2)))
      .join("L")}`;

  function showTimeline(choose) {
    const bands = spans
      .filter(({ missed }) => missed > 0)
      .map(({ first_frame, last_frame, missed, frames }) => {
        const [x, right] = [across(first_frame), across(last_frame + 1)];
        return svg("rect", {
          x,
          width: right - x,
          height: 100,
          "fill-opacity": Math.max(0.4, missed / frames),
        });
      });
    const borders = night.sequences.slice(1).map(({ first_frame }) => `M${across(first_frame)} 0V100`);
    const opacity = Math.max(0.3, Math.min(1, 10 / Math.sqrt(tracks.length)));
    const chart = svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      ...bands,
      svg("path", { class: "borders", d: borders.join("") }),
      svg("path", { d: tracks.map(stroke).join(""), "stroke-opacity": opacity }),
      lit,
    );
    chart.addEventListener("click", ({ clientX, clientY }) => {
      const { left, top, width, height } = chart.getBoundingClientRect();
      const onScreen = (track) => barOf(track).map(([x, y]) => [(x * width) / 100, (y * height) / 100]);
      choose(nearestTrack(tracks, onScreen, [clientX - left, clientY - top]));
    });
    const marks = [0, 0.25, 0.5, 0.75].map((share) => spans[Math.floor(share * spans.length)]);
    const labels = marks.map(({ start, first_frame }) => clock(start) || `frame ${first_frame}`);
    labels.push(clock(extent.end) || `frame ${extent.last_frame}`);
    part("night").append(
      chart,
      html("div", { class: "axis" }, ...labels.map((text) => html("span", {}, text))),
    );
  }

  function showPlots() {
    const axis = {
      frame: spans.map(({ first_frame }) => first_frame),
      time: spans.map(({ start }) => start),
      shade: spans.map(({ missed, frames }) => missed / frames),
      showsMedian: true,
    };
    const shifts = [
      { name: "x", values: dx },
      { name: "y", values: dy },
    ];
    const plots = [
      { title: "Shift", unit: "px", series: shifts, showsMedian: false },
      { title: "Sky", series: [{ values: sky }], digits: 4 },
      { title: "Noise", series: [{ values: noise }] },
      {
        title: "Star FWHM",
        unit: "px",
        series: [{ values: sigma.map((value) => value && FWHM_PER_SIGMA * value) }],
      },
    ];
    if (hasLimit) plots.push({ title: "Limiting mag", unit: band, series: [{ values: limits }], digits: 4 });
    part("plots").append(...plots.map((plot) => draw.plot({ ...axis, ...plot })));
  }

  /** `choose` hears of the track that the reader points at. */
  function start(choose) {
    showSummary();
    if (!extent) return ["review", "night"].forEach((id) => (part(id).hidden = true));
    showTimeline(choose);
    showPlots();
  }

  const light = (track) => lit.setAttribute("d", track ? stroke(track) : "");

  return { start, light };
})();
