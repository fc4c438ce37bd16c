// Draws fields, tracks and plots. Each function takes plain data and returns an element, and none
// knows where the data came from. Strings only ever become text nodes.
"use strict";

const draw = (() => {
  const UNKNOWN = "–";

  function filled(node, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  }
  const html = (tag, attributes = {}, ...children) =>
    filled(document.createElement(tag), attributes, children);
  const svg = (tag, attributes = {}, ...children) =>
    filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

  /** A whole number with its thousands set apart. */
  const count = (value) => value?.toLocaleString("en-US") ?? UNKNOWN;

  /** A number of any scale, to a few significant digits. */
  function number(value, digits = 3) {
    if (!Number.isFinite(value)) return UNKNOWN;
    const size = Math.abs(value);
    if (size !== 0 && (size < 1e-3 || size >= 1e7)) return value.toExponential(digits - 1);
    return size >= 10 ** (digits - 1) ? value.toFixed(0) : value.toPrecision(digits);
  }

  /** The time of day in an ISO 8601 time, or nothing. */
  const clock = (time) => time?.slice(11, 19) ?? "";

  /** Terms and their values, for a `dl`. */
  const facts = (pairs) =>
    pairs.map(([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value)));

  // Fields

  /**
   * An image with marks on it. `area` is the {x, y, width, height} that it covers. Each of `paths` is a
   * {track, label, method, path, style}, the topmost first, and each of `detections` an {x, y, snr}. All
   * places are in the input's pixels. `style` is a class, and `label` the track's number unless it is given.
   */
  function field(image, area, paths, detections = []) {
    const aspect = area.width / area.height;
    // In hundredths of the picture, so that lines and labels keep their size on any screen.
    const place = ([x, y]) => [
      (100 * (x + 0.5 - area.x)) / area.width,
      (100 * (y + 0.5 - area.y)) / area.height,
    ];
    const marks = paths.map((track) => mark(track, track.path.map(place), aspect));
    const rings = detections.map(({ x, y, snr }) =>
      pinned(place([x, y]), svg("circle", { class: "ring", r: 8 }, svg("title", {}, `${number(snr)} σ`))),
    );
    const node = html("div", { class: "picture" }, image, svg("svg", {}, ...marks.reverse(), ...rings));
    node.style.setProperty("--aspect", aspect);
    return node;
  }

  /** Shapes whose origin is at a place in the picture. */
  const pinned = ([x, y], ...shapes) => svg("svg", { class: "pin", x: `${x}%`, y: `${y}%` }, ...shapes);

  /** An open track has no number yet. */
  const numbered = (track) => (track ? { "data-track": track } : {});

  /** A track's line, with its label and an arrow where it was last within the picture. */
  function mark({ track, label = track ?? "", method, style = "" }, places, aspect) {
    const line = svg("polyline", { points: places.join(" ") });
    const group = svg(
      "g",
      { class: `mark ${style}`.trim(), ...numbered(track) },
      svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, line),
    );
    const end = places.findLastIndex((place) => place.every((part) => part >= 0 && part <= 100));
    if (end < 0) return group;

    const [[x, y], [fromX, fromY]] = [places[end], places[Math.floor(0.7 * end)]];
    const heading = (180 / Math.PI) * Math.atan2(y - fromY, (x - fromX) * aspect);
    const arrow = svg("path", { d: "M-6 -4L0 0L-6 4", transform: `rotate(${heading})` });
    const margin = Math.min(50, 6 + 2 * `${label}`.length);
    const isLeft = x > 100 - margin || (x > margin && x < fromX);
    const isBelow = y < 8 || (y < 92 && y > fromY);
    const offset = { x: isLeft ? -5 : 5, y: isBelow ? 12 : -4, "text-anchor": isLeft ? "end" : "start" };
    // Which way a lone streak went is not known.
    const hasDirection = method !== "streak" && end > 0;
    group.append(pinned(places[end], svg("text", offset, `${label}`), ...(hasDirection ? [arrow] : [])));
    return group;
  }

  // Tracks

  /** A square of whitened pixels, in sigmas; null is blank. */
  function cutout(sigmas, title, brightest = Math.max(...sigmas)) {
    const side = Math.sqrt(sigmas.length);
    const canvas = html("canvas", { class: "cutout", width: side, height: side, title });
    const white = Math.max(5, brightest);
    const black = -Math.max(1.5, 0.1 * white);
    const pixels = new ImageData(side, side);
    sigmas.forEach((value, index) => {
      const grey = (255 * ((value ?? black) - black)) / (white - black);
      pixels.data.set([grey, grey, grey, 255], 4 * index);
    });
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    return canvas;
  }

  /**
   * A point's cut-out, blurred by about a star's width so that a faint one shows, in sigmas of the noise that
   * is left. A sub-stack's is smooth already and would come out too bright, so the middle is held to `snr`.
   */
  function smoothed(sigmas, snr) {
    const side = Math.sqrt(sigmas.length);
    const blur = (values, step, position) =>
      values.map((value, index) => {
        const before = position(index) > 0 ? values[index - step] : 0;
        const after = position(index) < side - 1 ? values[index + step] : 0;
        return (before + 2 * value + after) / Math.sqrt(6);
      });
    const across = blur(sigmas, 1, (index) => index % side);
    const blurred = blur(across, side, (index) => Math.floor(index / side));
    const excess = Math.max(1, blurred[(side + 1) * (side / 2)] / (snr || Infinity));
    return blurred.map((value) => value / excess);
  }

  /** A known object's number, and its name if that says more. */
  const objectName = ({ object, object_name }) =>
    object_name && object_name !== object ? `${object} ${object_name}` : object;

  /** What a track is, as far as that is known. */
  function identity(track) {
    const { kind, object, candidates } = track;
    const which = object ? objectName(track) : candidates && `perhaps ${candidates}`;
    return [kind !== "unknown" && kind, which].filter(Boolean).join(" · ");
  }

  /** A track's magnitude, with the median of its points' `errors`, rounded up. */
  function magnitude(mag, errors) {
    const error = median(errors);
    return mag.toFixed(2) + (error === undefined ? "" : ` ± ${(Math.ceil(100 * error - 1e-3) / 100).toFixed(2)}`);
  }

  /** A list item with a track's stacked cut-out, its numbers, and the cut-outs of some of its points. */
  function track(row) {
    const { track, first_frame, last_frame, points, vx, vy, snr, method, mag, band, stack, samples } = row;
    const frames =
      first_frame === last_frame ? `frame ${first_frame}` : `frames ${first_frame}–${last_frame}`;
    const motion =
      method === "streak" ? "lone streak" : `${points} points · ${number(Math.hypot(vx, vy))} px/frame`;
    const errors = samples.map((point) => point.mag_error);
    const strip = samples
      .filter((point) => point.cutout)
      .map((point) =>
        cutout(smoothed(point.cutout, point.snr), `Frame ${point.frame}: ${number(point.snr)} σ`),
      );
    const heading = html("h4", {}, track ? `#${track}` : "Open", html("span", {}, `${number(snr)} σ`));
    heading.append(html("time", {}, clock(samples[0]?.time)));
    return html(
      "li",
      { class: "card track", ...numbered(track) },
      ...(stack ? [cutout(stack, "Its points, stacked")] : []),
      html(
        "div",
        {},
        heading,
        html("p", { class: "identity", title: identity(row) }, identity(row)),
        html("p", {}, motion),
        html("p", {}, frames),
        ...(Number.isFinite(mag) ? [html("p", {}, `mag ${magnitude(mag, errors)} (${band})`)] : []),
        html("div", { class: "strip" }, ...strip),
      ),
    );
  }

  // Plots

  /**
   * A figure of one or two `series`, each a {name, values, errors} with a value or null for each entry of
   * `frame` and `time`; `errors` may be left out. `shade` darkens each entry by a share from 0 to 1. The
   * scale spans the values, or else those of `scaleTo`. Entries are evenly spaced, or else at their `places`,
   * with a dot each. Pointing reads them, and so does the figure's `read(index)`. Otherwise it shows the last
   * entry, or with `showsMedian` the median. With `isInverted` the lowest value is at the top. A reading has so
   * many significant `digits`, unless `decimals` is given.
   */
  function plot(options) {
    const { title, unit = "", frame, time, series, shade = [], scaleTo, digits = 3, showsMedian } = options;
    const limits = range(scaleTo ?? series.flatMap(({ values }) => values));
    const [bottom, top] = options.isInverted ? limits.reverse() : limits;
    const last = frame.length - 1;
    const written = (value, digits) =>
      options.decimals && Number.isFinite(value) ? value.toFixed(options.decimals) : number(value, digits);
    const places = options.places ?? frame.map((_, index) => index);
    const width = places[last] || 1;
    const spot = (value, index) => `${places[index]} ${((100 * (top - value)) / (top - bottom)).toFixed(2)}`;
    const bands = shade.flatMap((share, x) =>
      share > 0 ? [svg("rect", { x: x - 0.5, y: -10, width: 1, height: 120, "fill-opacity": share })] : [],
    );
    const lines = series.flatMap(({ values, errors }, index) => [
      ...(errors ? [svg("path", { class: `series${index} errors`, d: bars(values, errors, spot) })] : []),
      svg("path", { class: `series${index}`, d: curve(values, spot, true) }),
      ...(options.places ? [svg("path", { class: `series${index} dots`, d: curve(values, spot) })] : []),
    ]);
    const cursor = svg("line", { y1: 0, y2: 100, visibility: "hidden" });
    const box = { viewBox: `0 -6 ${width} 112`, preserveAspectRatio: "none" };
    const chart = svg("svg", box, ...bands, cursor, ...lines);

    const label = (index) => clock(time[index]) || (index in frame ? `frame ${frame[index]}` : "");
    const [readout, moment] = [html("span", { class: "readout" }), html("span")];
    function read(pointed) {
      const [isPointed, index] = [pointed !== undefined, pointed ?? last];
      const isMedian = showsMedian && !isPointed;
      const reading = ({ name = "", values, errors }, which) => {
        const value = written(isMedian ? median(values) : values[index], digits);
        const error = !isMedian && errors?.[index] ? ` ± ${written(errors[index], 2)}` : "";
        return html("b", { class: `series${which}` }, html("i", {}, name), value + error);
      };
      readout.replaceChildren(isMedian ? "median" : "", ...series.map(reading), unit);
      moment.textContent = label(options.places ? last : index);
      const x = places[index] ?? 0;
      filled(cursor, { x1: x, x2: x, visibility: isPointed ? "visible" : "hidden" }, []);
    }
    chart.addEventListener("pointermove", ({ clientX }) => {
      const bounds = chart.getBoundingClientRect();
      const distances = places.map((x) => Math.abs(x / width - (clientX - bounds.left) / bounds.width));
      read(distances.indexOf(Math.min(...distances)));
    });
    chart.addEventListener("pointerleave", () => read());
    read();

    const scale = [top, bottom].map((value) => html("span", {}, value === 0 ? "0" : number(value, digits)));
    const figure = html(
      "figure",
      { class: "card plot" },
      html("figcaption", {}, html("h3", {}, title), readout),
      html("div", { class: "scale" }, ...scale),
      chart,
      html("div", { class: "axis" }, html("span", {}, label(0)), moment),
    );
    return Object.assign(figure, { read });
  }

  /** The middle of the values that are known. */
  function median(values) {
    const sorted = values.filter(Number.isFinite).sort((one, other) => one - other);
    return sorted[Math.floor(sorted.length / 2)];
  }

  /** The lowest and the highest value, never equal; NaN if there is none. */
  function range(values) {
    const known = values.filter(Number.isFinite);
    if (known.length === 0) return [NaN, NaN];
    const [low, high] = [Math.min(...known), Math.max(...known)];
    const margin = low < high ? 0 : 0.01 * Math.abs(high) || 1;
    return [low - margin, high + margin];
  }

  /** An SVG path that breaks where a value is missing. A value that stands alone is a dot. */
  function curve(values, spot, isJoined) {
    const step = (value, index) => {
      if (!Number.isFinite(value)) return "";
      const place = spot(value, index);
      return isJoined && Number.isFinite(values[index - 1]) ? `L${place}` : `M${place}h0`;
    };
    return values.map(step).join("");
  }

  /** An SVG path with a bar for each value that has an error. */
  function bars(values, errors, spot) {
    const bar = (value, index) =>
      `M${spot(value - errors[index], index)}L${spot(value + errors[index], index)}`;
    return values.map((value, index) => (errors[index] ? bar(value, index) : "")).join("");
  }

  return {
    ...{ html, svg, count, number, clock, facts, objectName, identity, magnitude },
    ...{ field, cutout, smoothed, track, plot, median },
  };
})();
