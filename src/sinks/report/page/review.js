// Joins the parts: what is chosen, and the keys that change it.

const chosen = { sequence: night.sequences[0], track: undefined, isZoomed: false };

function showChosen() {
  const { sequence, track, isZoomed } = chosen;
  const judged = verdicts.judged().length;
  part("save").hidden = judged === 0;
  part("save").textContent = `Save ${words.several(judged, "verdict")}`;
  part("zoom").setAttribute("aria-pressed", isZoomed);
  if (sequence) field.show(sequence, track, isZoomed);
  overview.light(track);
  if (!track) return card.clear();
  const focused = part("track").querySelector(".bar :focus")?.className;
  card.show(track, judge);
  if (focused) part("track").querySelector(`.${focused}`).focus();
  list.show(track);
}

function choose(track) {
  if (!track) return;
  const sequence = night.sequences.find(({ sequence }) => sequence === track.sequence);
  Object.assign(chosen, { sequence, track });
  showChosen();
}

const chooseNumber = (text) => choose(tracks.find(({ track }) => track === Number(text.replace(/\D/g, ""))));

function chooseSequence(index) {
  const sequence = night.sequences[index];
  if (!sequence) return;
  Object.assign(chosen, { sequence, track: list.firstIn(sequence.sequence) });
  showChosen();
}

/** A new verdict moves on to the next track. */
function judge(verdict) {
  if (!chosen.track) return;
  verdicts.toggle(chosen.track, verdict);
  choose(list.after(verdicts.of(chosen.track) ? 1 : 0));
}

function toggleZoom() {
  chosen.isZoomed = !chosen.isZoomed;
  showChosen();
}

const move = (rows) => () => choose(list.after(rows));
const KEYS = {
  j: move(1),
  k: move(-1),
  b: card.toggleBlinking,
  ",": () => card.stepAndHold(-1),
  ".": () => card.stepAndHold(1),
  z: toggleZoom,
  y: () => judge("keep"),
  n: () => judge("reject"),
  "[": () => chooseSequence(part("sequence").selectedIndex - 1),
  "]": () => chooseSequence(part("sequence").selectedIndex + 1),
};
/** Elsewhere these scroll the page. */
const LIST_KEYS = {
  ArrowDown: move(1),
  ArrowUp: move(-1),
  PageDown: move(10),
  PageUp: move(-10),
  Home: move(-Infinity),
  End: move(Infinity),
  ArrowLeft: KEYS[","],
  ArrowRight: KEYS["."],
  " ": KEYS.b,
};

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const isShortcut =
    event.metaKey || ((event.ctrlKey || event.altKey) && !event.getModifierState("AltGraph"));
  const action = (target === part("list") && LIST_KEYS[key]) || KEYS[key.toLowerCase()];
  if (!action || isShortcut) return;
  event.preventDefault();
  action();
});
addEventListener("hashchange", () => chooseNumber(location.hash));
part("find").addEventListener("input", ({ target }) => chooseNumber(target.value));
part("zoom").addEventListener("click", toggleZoom);
part("save").addEventListener("click", verdicts.save);
part("sequence").addEventListener("change", ({ target }) => chooseSequence(target.selectedIndex));
part("sequence").hidden = part("sequence-keys").hidden = night.sequences.length < 2;
for (const [sequence, { length }] of tracksOfSequence) {
  const label = `Sequence ${sequence} · ${words.several(length, "track")}`;
  part("sequence").append(html("option", { value: sequence }, label));
}

for (const panel of [overview, list, field]) panel.start(choose);
chooseNumber(location.hash);
if (!chosen.track) choose(list.after(0));
if (chosen.track) part("list").focus({ preventScroll: true });
else showChosen();
