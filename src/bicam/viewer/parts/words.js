// The view in words and figures, for the page and the saved picture alike.

const counted = (count) => count.toLocaleString("en");
const minus = (text) => text.replaceAll("-", "\u2212");
const signed = (value) => minus((value < 0 ? "" : "+") + value.toPrecision(2));
const capitalised = (word) => word[0].toUpperCase() + word.slice(1);

// Two figures however small it is, since a map's colours do not show that a class is hopeless.
function percent(chance) {
  const share = 100 * chance;
  if (share >= 1) return `${share.toFixed(1)}%`;
  if (share >= 0.001) return `${share.toPrecision(2)}%`;
  return minus(share > 0 ? `${share.toExponential(1)}%` : "<1e-42%");  // The end of float32.
}

// By what the columns are. `number` writes what stands beside a column's name.
const WORDS = {
  classes: {
    column: "class", up: "helps", down: "hurts", asking: "Why ", against: ", and not ", kept: "most likely",
    number: percent, ranked: true,
  },
  values: {
    column: "value", up: "raises", down: "lowers", asking: "What raises ", against: " above ", kept: "first",
    number: (value) => minus(String(Number(value.toPrecision(4)))), ranked: false,
  },
  words: {
    column: "word", up: "helps", down: "hurts", asking: "Why ", against: ", and not ", kept: "chosen",
    number: percent, ranked: false,
  },
}[data.columns];

const nameOf = (slot) => data.short[view.maps.classes[slot]];
const numberOf = (slot) => WORDS.number(view.maps.chances[slot]);

// A line each for the prediction, the true class and the columns on the map, as [title, figures].
function facts() {
  const { photo, maps, slot, rival, truth } = view;
  const hasTrueValue = photo.trueValue != null;
  const slots = new Set([WORDS.ranked || hasTrueValue ? 0 : null, truth, slot, rival]);
  slots.delete(null);
  return [...slots].map((at) => {
    const roles = [];
    // Where each class has its own sigmoid, even the best may be one that the model rejects.
    if (at === 0 && WORDS.ranked) roles.push(data.independent && maps.chances[0] < 0.5 ? "most likely" : "predicted");
    if (at === truth) roles.push("true");
    let figures = numberOf(at);
    if (at > 0 && WORDS.ranked) figures += `, rank ${counted(maps.ranks[at])} of ${counted(data.count)}`;
    if (at === 0 && hasTrueValue) figures += ` (truly ${WORDS.number(photo.trueValue)})`;
    return [(roles.length ? `${capitalised(roles.join(" and "))}: ` : "") + nameOf(at), figures];
  });
}

// What the scale's two ends say.
function scaleEnds() {
  const { slot, rival, show, limit } = view;
  const side = (at, otherwise) => `for ${nameOf(at).length > 28 ? otherwise : nameOf(at)}`;
  const [down, up] = rival === null ? [WORDS.down, WORDS.up] : [side(rival, "the second"), side(slot, "the first")];
  return [show === "helps" ? "0" : `${down} ${signed(-limit)}`, show === "hurts" ? "0" : `${signed(limit)} ${up}`];
}

// Sentences on what is drawn and what is left out.
function notes(isHatched) {
  const { slot, rival, show, values } = view;
  if (show === "photo") return ["The photo alone, without the map."];
  const sentences = [];
  if (show !== "both") {
    const word = show === "helps" ? WORDS.up : WORDS.down;
    const what = rival === null ? `${word} ${nameOf(slot)}` : `speaks for ${nameOf(show === "helps" ? slot : rival)}`;
    sentences.push(`${capitalised(word)} only: this shows what ${what}, and hides the ${show === "helps" ? "blue" : "red"}.`);
  }
  const ratio = positiveToNegative(values);
  sentences.push(`PNR ${Number.isFinite(ratio) ? Number(ratio.toPrecision(3)) : "\u221e"}: the positive-to-negative ratio, all the red over all the blue.`);
  if (isHatched) sentences.push("Hatching: cropped away, unseen by the model.");
  return sentences;
}

for (const node of document.querySelectorAll("[data-word]")) node.textContent = capitalised(WORDS[node.dataset.word]);
