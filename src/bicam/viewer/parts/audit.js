// The audit: an overview of the findings, and the viewer wherever the address names a photo.

const FIRST_FINDINGS = 5;
const some = (count, one, many = `${one}s`) => `${counted(count)} ${count === 1 ? one : many}`;
const photosOf = (finding) => [...data.photos.keys()].filter((number) => data.photos[number].finding === finding);
const openPhoto = (number) => go({ photo: number + 1, patch: null });
const closePhoto = () => go({ photo: null, class: null, patch: null });

const NOT_CONFIRMED = "Not confirmed: it did not clearly beat random parts in either test.";

function account(finding, ...more) {
  const { label, confirmed, sentences: [first, ...others] } = data.findings[finding];
  return element("div", { className: "account" },
    element("h3", {}, `${finding + 1}. ${label}`),
    element("p", { className: "lead" }, confirmed ? first : NOT_CONFIRMED),
    element("p", {}, (confirmed ? others : [first, ...others]).join(" ")),
    ...more);
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Two paths in a mask's own units: its edges, and all that lies outside it.
function maskPaths({ mask, maskSide: side }) {
  const bytes = unpack(mask, Uint8Array);
  const bit = (at) => (bytes[at >> 3] >> (7 - (at % 8))) & 1;
  const has = (x, y) => (x >= 0 && x < side && y >= 0 && y < side ? bit(y * side + x) : 0);
  let edges = "", outside = `M${-9 * side} ${-9 * side}h${19 * side}v${19 * side}h${-19 * side}z`;
  for (let y = 0; y <= side; y++) {
    for (let x = 0; x <= side; x++) {
      if (has(x, y) !== has(x, y - 1)) edges += `M${x} ${y}h1`;
      if (has(x, y) !== has(x - 1, y)) edges += `M${x} ${y}v1`;
      if (has(x, y)) outside += `M${x} ${y}v1h1v-1z`;  // Drawn the other way round, so a hole.
    }
  }
  return { edges, outside };
}

// What was tested, to lay over a picture of this part of the photo.
function outline(photo, [top, left, height, width]) {
  const { edges, outside } = maskPaths(photo), [y, x, down, across] = photo.view;
  const transform = `translate(${x} ${y}) scale(${across / photo.maskSide} ${down / photo.maskSide})`;
  return shape("svg", { class: "outline", viewBox: `${left} ${top} ${width} ${height}`, preserveAspectRatio: "none" },
    shape("g", { transform },
      shape("path", { class: "veil", d: outside }), shape("path", { class: "casing", d: edges }), shape("path", { class: "edge", d: edges })));
}

function crops(finding) {
  return element("div", { className: "crops" }, ...photosOf(finding).map((number) => {
    const { folder, name, crop, square } = data.photos[number];
    return element("button", { title: folder + name, onclick: () => openPhoto(number) },
      element("img", { src: jpegOf(crop), alt: `The pattern in ${name}` }), outline(data.photos[number], square));
  }));
}

const findingCards = data.findings.map((_, finding) => {
  const link = element("button", { className: "link", onclick: () => openPhoto(photosOf(finding)[0]) }, "See the photos and their maps");
  return element("li", { className: `finding card${data.findings[finding].confirmed ? "" : " unconfirmed"}` }, account(finding, link), crops(finding));
});

function showSummary({ images, labelled, mistakes, accuracy, confusions }) {
  $("accuracy").textContent = labelled ? `${(100 * accuracy).toFixed(1)}%` : "Unknown";
  $("counts").textContent = labelled
    ? `${some(mistakes, "mistake")} in ${some(labelled, "labelled photo")}${labelled < images ? `, of ${counted(images)} in all` : ""}.`
    : `${some(images, "photo")} with no true classes. The findings need none.`;
  $("confusions").append(...confusions.map((mix) => element("li", {},
    element("b", {}, mix.true), " taken for ", element("b", {}, mix.predicted), `: ${some(mix.count, "photo")}`)));
  if (!confusions.length) $("confusions").append(element("li", {}, labelled ? "None." : "Unknown without true classes."));
}

function showFindings() {
  const { total, confirmed, tooSmall, summary: { failed } } = data;
  const rest = findingCards.slice(Math.min(FIRST_FINDINGS, confirmed));
  const doubtful = data.findings.filter((finding) => !finding.confirmed).length;
  $("findings").append(...findingCards.slice(0, findingCards.length - rest.length));
  if (!confirmed) {
    const none = total ? "No pattern was confirmed by its tests." : "No pattern recurs in enough photos of a class.";
    $("findings").append(element("li", { className: "card" }, none));
  }
  $("others").append(...rest);
  $("more").hidden = !rest.length;
  $("more").firstChild.textContent = [
    rest.length > doubtful && some(rest.length - doubtful, "more finding"),
    doubtful && some(doubtful, "pattern that was not confirmed", "patterns that were not confirmed"),
  ].filter(Boolean).join(", and ");
  $("limits").textContent = [
    total > findingCards.length && `These are the first ${findingCards.length} of ${counted(total)} findings.`,
    tooSmall && `${some(tooSmall, "class", "classes")} had too few photos to search.`,
    failed && `${some(failed, "file")} could not be read.`,
    "An audit sees only what recurs in these photos and has a place in them, so it cannot show that a model is sound.",
  ].filter(Boolean).join(" ");
}

$("picture").append(element("div", { id: "outline" }));

onView(({ newPhoto }) => {
  $("outline").hidden = view.show === "photo";
  if (!newPhoto) return;
  const { finding, size, trueClass } = view.photo;
  $("outline").replaceChildren(outline(view.photo, [0, 0, ...size]));
  if ($("chooser").finding !== finding) {
    $("chooser").finding = finding;
    $("chooser").replaceChildren(
      element("button", { id: "back", className: "link", onclick: closePhoto }, "\u2039 All findings"),
      account(finding), crops(finding), element("p", { id: "truth", className: "faint" }));
  }
  const truth = trueClass === null ? "" : ` This photo's true class is \u201c${data.short[trueClass]}\u201d.`;
  $("truth").textContent = `The yellow line surrounds all that was pasted and greyed out.${truth}`;
  $("chooser").querySelectorAll(".crops button").forEach((button, place) =>
    button.setAttribute("aria-current", photosOf(finding)[place] === view.number));
});

document.title = "bicam audit";
showSummary(data.summary);
showFindings();
// The viewer's last hint is about comparing classes, which this page does not.
$("keys").lastChild.remove();
keyActions.delete("Escape");
onKeys({ Escape: () => (view.pin === null ? closePhoto() : adjust({ patch: null })) }, ["Esc"], "unpin, all findings");

onAddress(() => {
  const wasOpen = $("overview").hidden, isOpen = addressed("photo") - 1 in data.photos;
  $("overview").hidden = isOpen;
  $("viewer").hidden = !isOpen;
  if (isOpen) openView();
  if (isOpen && !wasOpen) scrollTo(0, 0);
  if (wasOpen && !isOpen) {  // Back to where the reader was.
    if ($("more").contains(findingCards[view.photo.finding])) $("more").open = true;
    findingCards[view.photo.finding].querySelector(".link").focus();
  }
});
