// The report's controls. Labels and file names reach the page only as text nodes.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const LISTED = 50;
const fold = (text) => text.normalize("NFKC").toLowerCase().replaceAll("_", " ");
const searchable = data.names.map(fold);
const state = { number: 0, slot: 0, rival: null, cell: null, show: "both", opacity: data.palette.opacity };
let photo, maps, pixels, values, caption;

const percent = (p) => (p < 0.001 ? "<0.1%" : `${(100 * p).toFixed(1)}%`);
const signed = (value) => (value < 0 ? "\u2212" : "+") + Math.abs(value).toPrecision(2);
const shown = (number) => (data.showsValues ? String(Number(number.toPrecision(4))).replace("-", "\u2212") : percent(number));
const COLUMNS = data.showsValues ? "values" : "classes";
const [UP, DOWN] = data.showsValues ? ["raises", "lowers"] : ["helps", "hurts"];
const nameOf = (slot) => data.short[maps.classes[slot]];
const jpegOf = (entry) => `data:image/jpeg;base64,${entry.jpeg}`;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function labelled(slot, name, number, ...more) {
  return element("button", { title: data.names[maps.classes[slot]], onclick: () => choose(slot) },
    element("span", { className: "name" }, name), element("span", { className: "number" }, number), ...more);
}

async function openPhoto(number) {
  number = state.number = (number + data.photos.length) % data.photos.length;
  const image = element("img", { src: jpegOf(data.photos[number]) });
  await image.decode();
  if (number !== state.number) return;
  photo = data.photos[number];
  maps = new Maps(photo);
  Object.assign($("map"), { width: image.width, height: image.height });
  const pen = $("map").getContext("2d");
  pen.drawImage(image, 0, 0);
  pixels = pen.getImageData(0, 0, image.width, image.height);
  $("picture").style.setProperty("--aspect", image.width / image.height);
  const truth = maps.classes.indexOf(photo.truth);
  Object.assign(state, { slot: 0, rival: truth > 0 ? truth : null, cell: null });
  $("position").textContent = `${number + 1} / ${data.photos.length}`;
  [...$("strip").children].forEach((button, i) => button.setAttribute("aria-current", i === number));
  const current = $("strip").children[number];
  $("strip").scrollLeft = current.offsetLeft - $("strip").offsetLeft - $("strip").clientWidth / 2;
  $("search").placeholder = `Search ${maps.classes.length.toLocaleString("en")} ${COLUMNS}`;
  $("search").hidden = maps.classes.length < 2;
  listClasses();
  draw();
}

function listClasses() {
  const words = fold($("search").value).split(/\s+/);
  const found = [...maps.classes.keys()].filter((slot) => words.every((word) => searchable[maps.classes[slot]].includes(word)));
  $("classes").replaceChildren(...found.slice(0, LISTED).map((slot) => {
    const bar = element("i", { hidden: data.showsValues });
    bar.style.width = `${100 * maps.chances[slot]}%`;
    const pick = labelled(slot, nameOf(slot) + (maps.classes[slot] === photo.truth ? " (true class)" : ""), shown(maps.chances[slot]), bar);
    pick.className = "pick";
    const against = element("button", { className: "against", ariaLabel: `Compare with ${nameOf(slot)}`, onclick: () => compare(slot) }, "vs");
    const item = element("li", {}, pick, against);
    item.dataset.slot = slot;
    return item;
  }));
  const notes = [];
  if (!found.length) notes.push(`No ${data.showsValues ? "value" : "class"} matches.`);
  if (found.length > LISTED) notes.push(`Search to reach the other ${(found.length - LISTED).toLocaleString("en")}.`);
  if (maps.classes.length < data.count) {
    notes.push(`Only the ${maps.classes.length.toLocaleString("en")} ${data.showsValues ? "first" : "most likely"} of ${data.count.toLocaleString("en")} ${COLUMNS} are kept, ${photo.reason}.`);
  }
  $("note").textContent = notes.join(" ");
  markClasses();
}

function markClasses() {
  for (const item of $("classes").children) {
    const slot = Number(item.dataset.slot), [pick, against] = item.children;
    item.className = slot === state.slot ? "chosen" : slot === state.rival ? "rival" : "";
    pick.setAttribute("aria-pressed", slot === state.slot);
    against.setAttribute("aria-pressed", slot === state.rival);
    against.disabled = slot === state.slot;
  }
}

function choose(slot) {
  Object.assign(state, { slot, rival: slot === state.rival ? state.slot : state.rival });
  draw();
}

function compare(slot) {
  state.rival = slot === state.rival ? null : slot;
  draw();
}

function draw() {
  const { slot, rival } = state, alone = rival === null;
  values = maps.map(slot, rival);
  const limit = colourLimit(values, data.palette.percentile);
  $("map").getContext("2d").putImageData(overlay(pixels, photo, values.map((v) => v / limit), state, data.palette), 0, 0);
  const tone = (className, at) => element("span", { className }, nameOf(at));
  const [asking, against] = data.showsValues ? ["What raises ", " above "] : ["Why ", ", and not "];
  $("question").replaceChildren(asking, tone("helps", slot), ...(alone ? [] : [against, tone("hurts", rival)]), "?");
  const truth = slot === 0 && photo.trueValue != null ? ` (truly ${shown(photo.trueValue)})` : "";
  const chances = shown(maps.chances[slot]) + truth + (alone ? "" : ` against ${shown(maps.chances[rival])}`);
  caption = {
    question: $("question").textContent,
    facts: `${photo.name}  \u00b7  ${chances}  \u00b7  PNR ${Number(positiveToNegative(values).toPrecision(3))}`,
    low: `${alone ? DOWN : `for ${nameOf(rival)}`} ${signed(-limit)}`,
    high: `${signed(limit)} ${alone ? UP : `for ${nameOf(slot)}`}`,
  };
  for (const id of ["facts", "low", "high"]) $(id).textContent = caption[id];
  $("bar").style.background = `linear-gradient(90deg, ${scaleColours(data.palette, state.opacity)})`;
  $("clear").hidden = alone;
  markClasses();
  inspect(state.cell);
}

function inspect(cell) {
  state.cell = cell;
  $("cursor").hidden = cell === null;
  const [rows, cols] = photo.shape, row = Math.floor(cell / cols), col = cell % cols;
  $("where").textContent = cell === null ? "Point at a patch to read it" : `Row ${row + 1}, column ${col + 1}`;
  $("value").textContent = cell === null ? "" : signed(values[cell]);
  $("value").className = values[cell] < 0 ? "hurts" : "helps";
  for (const [id, sign] of [["helped", 1], ["hurt", -1]]) {
    const strongest = cell === null ? [] : maps.strongest(cell, sign, 4);
    $(id).replaceChildren(...strongest.map(({ slot, value }) => element("li", {}, labelled(slot, nameOf(slot), signed(value)))));
  }
  const [top, left, tall, wide] = photo.grid.map((length, i) => (100 * length) / photo.size[i % 2]);
  Object.assign($("cursor").style, {
    top: `${top + (tall * row) / rows}%`, left: `${left + (wide * col) / cols}%`, height: `${tall / rows}%`, width: `${wide / cols}%`,
  });
}

function point(event) {
  const box = $("map").getBoundingClientRect();
  const [row, col] = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width].map((share, axis) => {
    const at = share * photo.size[axis], cell = Math.floor(((at - photo.grid[axis]) / photo.grid[axis + 2]) * photo.shape[axis]);
    return at < photo.seen[axis] || at >= photo.seen[axis] + photo.seen[axis + 2] ? NaN : Math.min(Math.max(cell, 0), photo.shape[axis] - 1);
  });
  const cell = row * photo.shape[1] + col;
  if (cell !== state.cell) inspect(Number.isNaN(cell) ? null : cell);
}

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

$("map").onpointermove = $("map").onpointerdown = point;
$("map").onkeydown = (event) => {
  if (!(event.key in ARROWS)) return;
  event.preventDefault();
  const [rows, cols] = photo.shape, from = state.cell ?? (rows >> 1) * cols + (cols >> 1);
  const [row, col] = [Math.floor(from / cols), from % cols].map((at, axis) =>
    Math.min(Math.max(at + ARROWS[event.key][axis], 0), photo.shape[axis] - 1));
  inspect(row * cols + col);
};
$("chooser").onkeydown = (event) => {
  const item = event.target.closest("li"), step = ARROWS[event.key]?.[0] || (!item && event.key === "Enter");
  if (!step) return;
  event.preventDefault();
  const next = !item ? $("classes").firstChild : step > 0 ? item.nextSibling : item.previousSibling;
  if (!next) return step < 0 && $("search").focus();
  next.firstChild.focus();
  if (Number(next.dataset.slot) !== state.rival) next.firstChild.click();
};
document.onkeydown = (event) => {
  if (event.target === $("search") || event.ctrlKey !== event.altKey || event.metaKey) return;
  const action = { "/": () => $("search").focus(), "[": $("previous").onclick, "]": $("next").onclick, Escape: $("clear").onclick }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
};
$("search").oninput = listClasses;
$("clear").onclick = () => compare(null);
$("previous").onclick = () => openPhoto(state.number - 1);
$("next").onclick = () => openPhoto(state.number + 1);
$("controls").oninput = () => {
  Object.assign(state, { show: $("show").querySelector(":checked").value, opacity: Number($("opacity").value) });
  draw();
};
$("save").onclick = () => {
  const href = poster($("map"), caption, scaleColours(data.palette, state.opacity)).toDataURL();
  element("a", { href, download: `${photo.name.replace(/\.\w+$/, "")}-${nameOf(state.slot)}.png` }).click();
};

$("about").textContent = `${data.model}  \u00b7  ${data.method}  \u00b7  ${data.task}`;
const capitalised = (word) => word[0].toUpperCase() + word.slice(1);
const WORDS = { up: capitalised(UP), down: capitalised(DOWN), columns: COLUMNS };
for (const node of document.querySelectorAll("[data-word]")) node.textContent = WORDS[node.dataset.word];
$("opacity").value = state.opacity;
$("pager").hidden = $("strip").hidden = data.photos.length < 2;
$("strip").append(...data.photos.map((entry, number) =>
  element("button", { title: entry.name, tabIndex: -1, onclick: () => openPhoto(number) }, element("img", { src: jpegOf(entry), alt: entry.name, loading: "lazy" }))));
openPhoto(0);
