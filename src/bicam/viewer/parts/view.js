// What the viewer shows, read from the address, and the ways to change it. The parts that draw it
// each listen with `onView`.

const SHOWS = ["both", "helps", "hurts", "photo"];
const view = {
  number: null, photo: null, maps: null,
  slot: 0, rival: null, truth: null,  // Slots of `maps`.
  values: null, limit: null,  // The map, and where its colours end.
  show: "both", opacity: 1, pin: null,
};
const viewListeners = [];

// `listener` is told whether the photo is new, and whether the chosen column is.
function onView(listener) {
  viewListeners.push(listener);
}

function openView() {
  const asked = addressed("photo") - 1, number = asked in data.photos ? asked : 0;
  const photo = data.photos[number], newPhoto = number !== view.number;
  const maps = newPhoto ? new Maps(photo) : view.maps;
  const slotOf = (index) => (maps.classes.includes(index) ? maps.classes.indexOf(index) : null);
  const chosen = slotOf(addressed("class")), slot = chosen ?? 0, truth = slotOf(photo.truth);
  // Until a class is chosen, a mistake shows its prediction against the true class.
  const against = slotOf(addressed("versus")) ?? (chosen === null ? truth : null);
  const rival = against === slot ? null : against;
  const values = maps.map(slot, rival), newColumn = newPhoto || slot !== view.slot;
  const pin = addressed("patch");
  Object.assign(view, {
    number, photo, maps, slot, rival, truth, values,
    limit: colourLimit(values, data.palette.percentile),
    show: SHOWS.includes(address.get("show")) ? address.get("show") : "both",
    opacity: Math.min((addressed("opacity") ?? 100 * data.palette.opacity) / 100, 1),
    pin: pin < maps.cells ? pin : null,
  });
  for (const listener of viewListeners) listener({ newPhoto, newColumn });
}

function goToPhoto(number) {
  const count = data.photos.length, wrapped = (number + count) % count;
  if (wrapped !== view.number) go({ photo: wrapped + 1, class: null, versus: null, patch: null });
}

function goToColumns(slot, rival) {
  if (slot === view.slot && rival === view.rival) return;
  const { classes } = view.maps;
  go({ photo: view.number + 1, class: classes[slot], versus: rival === null ? null : classes[rival] });
}

// Choosing the rival swaps the two.
const choose = (slot) => goToColumns(slot, slot === view.rival ? view.slot : view.rival);
const compare = (slot) => goToColumns(view.slot, slot === view.rival ? null : slot);

// For the small things, which would make Back tedious.
const adjust = (changes) => go(changes, { replace: true });
