// Reading one patch: the pinned one, or else the one under the pointer.

let pointed = null;

function columnButton(slot, name, number) {
  return element("button", { title: data.names[view.maps.classes[slot]], onclick: () => choose(slot) },
    element("span", { className: "name" }, name), element("span", { className: "number" }, number));
}

function showPatch() {
  const { photo, maps, values, pin } = view, cell = pin ?? pointed;
  const [rows, cols] = photo.shape, row = Math.floor(cell / cols), col = cell % cols;
  $("where").textContent = cell === null ? "Click a patch to pin it" : `Row ${row + 1}, column ${col + 1}`;
  $("value").textContent = cell === null ? "" : signed(values[cell]);
  $("value").className = values[cell] < 0 ? "hurts" : "helps";
  $("unpin").hidden = pin === null;
  for (const [id, sign] of [["helped", 1], ["hurt", -1]]) {
    const strongest = cell === null ? [] : maps.strongest(cell, sign, 4);
    $(id).replaceChildren(...strongest.map(({ slot, value }) => element("li", {}, columnButton(slot, nameOf(slot), signed(value)))));
  }
  const [top, left, tall, wide] = photo.grid.map((length, i) => (100 * length) / photo.size[i % 2]);
  Object.assign($("cursor"), { hidden: cell === null, className: pin === null ? "" : "pinned" });
  Object.assign($("cursor").style, {
    top: `${top + (tall * row) / rows}%`, left: `${left + (wide * col) / cols}%`, height: `${tall / rows}%`, width: `${wide / cols}%`,
  });
}

const withinGrid = (at, axis) => Math.min(Math.max(at, 0), view.photo.shape[axis] - 1);

// Null where the model never looked.
function cellUnder(event) {
  const { size, seen, grid, shape } = view.photo, box = $("map").getBoundingClientRect();
  const place = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width].map((share, axis) => share * size[axis]);
  if (place.some((at, axis) => at < seen[axis] || at >= seen[axis] + seen[axis + 2])) return null;
  const [row, col] = place.map((at, axis) => withinGrid(Math.floor(((at - grid[axis]) / grid[axis + 2]) * shape[axis]), axis));
  return row * shape[1] + col;
}

function movePin(down, across) {
  const [rows, cols] = view.photo.shape, from = view.pin ?? pointed ?? (rows >> 1) * cols + (cols >> 1);
  adjust({ patch: withinGrid(Math.floor(from / cols) + down, 0) * cols + withinGrid((from % cols) + across, 1) });
}

function pointAt(cell) {
  if (cell === pointed) return;
  pointed = cell;
  if (view.pin === null) showPatch();
}

$("map").onpointermove = (event) => pointAt(cellUnder(event));
$("map").onpointerleave = () => pointAt(null);
$("map").onclick = (event) => {
  const cell = cellUnder(event);
  adjust({ patch: cell === view.pin ? null : cell });
  if (view.pin !== null) bringUnderFigure($("patch"));
};
$("unpin").onclick = () => adjust({ patch: null });

onView(({ newPhoto }) => {
  if (newPhoto) pointed = null;
  showPatch();
});
