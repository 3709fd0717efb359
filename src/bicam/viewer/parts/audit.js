// The audit: an overview of the findings, and the viewer wherever the address names a photo.

const FIRST_FINDINGS = 5;
const some = (count, one, many = `${one}s`) => `${counted(count)} ${count === 1 ? one : many}`;
const photosOf = (finding) => [...data.photos.keys()].filter((number) => data.photos[number].finding === finding);
const openPhoto = (number) => go({ photo: number + 1, patch: null });
const closePhoto = () => go({ photo: null, class: null, patch: null });

function account(finding, ...more) {
  const { label, sentences: [pasted, ...others], count, tried } = data.findings[finding];
  const sizes = `Found in ${some(count, "photo")}, pasted into ${tried.pasted} and greyed out in ${tried.removed}.`;
  return element("div", { className: "account" },
    element("h3", {}, `${finding + 1}. ${label}`),
    element("p", { className: "lead" }, pasted),
    element("p", {}, others.join(" ")),
    element("p", { className: "faint" }, sizes),
    ...more);
}

function crops(finding) {
  return element("div", { className: "crops" }, ...photosOf(finding).map((number) => {
    const { folder, name, crop } = data.photos[number];
    return element("button", { title: folder + name, onclick: () => openPhoto(number) },
      element("img", { src: jpegOf(crop), alt: `The pattern in ${name}` }));
  }));
}

const findingCards = data.findings.map((_, finding) => {
  const link = element("button", { className: "link", onclick: () => openPhoto(photosOf(finding)[0]) }, "See the photos and their maps");
  return element("li", { className: "finding card" }, account(finding, link), crops(finding));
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
  const rest = findingCards.slice(FIRST_FINDINGS), { total, tooSmall, summary: { failed } } = data;
  $("findings").append(...findingCards.slice(0, FIRST_FINDINGS));
  if (!total) $("findings").append(element("li", { className: "card" }, "No pattern recurs in enough photos of a class."));
  $("others").append(...rest);
  $("more").hidden = !rest.length;
  $("more").firstChild.textContent = some(rest.length, "more finding");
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
  const { finding, box, size, trueClass } = view.photo;
  const [left, top, right, bottom] = box.map((at, side) => (100 * at) / size[1 - (side % 2)]);
  Object.assign($("outline").style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
  if ($("chooser").finding !== finding) {
    $("chooser").finding = finding;
    $("chooser").replaceChildren(
      element("button", { id: "back", className: "link", onclick: closePhoto }, "\u2039 All findings"),
      account(finding), crops(finding), element("p", { id: "truth", className: "faint" }));
  }
  const truth = trueClass === null ? "" : ` This photo's true class is \u201c${data.short[trueClass]}\u201d.`;
  $("truth").textContent = `The dashed box marks the pattern.${truth}`;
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
    if (view.photo.finding >= FIRST_FINDINGS) $("more").open = true;
    findingCards[view.photo.finding].querySelector(".link").focus();
  }
});
