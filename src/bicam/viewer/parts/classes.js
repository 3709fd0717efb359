// The list of classes, in which the user chooses what the map explains.

const LISTED = 50;
let found = [];  // The slots that fit the search, best first.
let justTyped = false;  // Down then goes to the best fit, wherever the chosen class is.

$("chooser").append(
  element("input", { id: "search", type: "search", ariaLabel: "Search", autocomplete: "off" }),
  element("ul", { id: "classes", ariaLabel: capitalised(data.columns) }),
  element("p", { id: "note", className: "faint" }));

const rowOf = (slot) => [...$("classes").children].find((row) => row.slotNumber === slot);

function classRow(slot) {
  const { maps, truth } = view;
  const pick = columnButton(slot, nameOf(slot) + (slot === truth ? " (true class)" : ""), numberOf(slot));
  pick.className = "pick";
  if (WORDS.ranked) {
    pick.prepend(element("span", { className: "rank faint", title: "Rank" }, maps.ranks[slot]));
    pick.append(element("i", { style: `width: ${100 * maps.chances[slot]}%` }));
  }
  const against = element("button", { className: "against", ariaLabel: `Compare with ${nameOf(slot)}`, onclick: () => compare(slot) }, "vs");
  return element("li", { slotNumber: slot }, pick, against);
}

// The best fits, and those in the heading whatever their ranks. A row that stays keeps its focus.
function listClasses() {
  const { maps, photo, slot, rival, truth } = view, list = $("classes");
  found = search($("search").value, maps.classes);
  const listed = found.filter((at, place) => place < LISTED || [slot, rival, truth].includes(at));
  for (const row of [...list.children]) if (!listed.includes(row.slotNumber)) row.remove();
  listed.forEach((at, place) => {
    const row = rowOf(at) ?? classRow(at), [pick, against] = row.children;
    if (list.children[place] !== row) list.insertBefore(row, list.children[place] ?? null);
    row.className = at === slot ? "chosen" : at === rival ? "rival" : "";
    pick.setAttribute("aria-pressed", at === slot);
    against.setAttribute("aria-pressed", at === rival);
    against.disabled = at === slot;
  });
  const sentences = [];
  if (!found.length) sentences.push(`No ${WORDS.column} matches.`);
  if (found.length > listed.length) sentences.push(`Search to reach the other ${counted(found.length - listed.length)}.`);
  if (maps.classes.length < data.count) {
    sentences.push(`Only the ${counted(maps.classes.length)} ${WORDS.kept} of ${counted(data.count)} ${data.columns} are kept, ${photo.reason}.`);
  }
  Object.assign($("note"), { textContent: sentences.join(" "), hidden: !sentences.length });
}

const revealChosen = () => scrollWithin($("classes"), rowOf(view.slot));

function clearSearch() {
  $("search").value = "";
  justTyped = false;
  listClasses();
  revealChosen();
}

function stepClass(step) {
  const candidates = found.filter((slot) => slot !== view.rival);
  const next = justTyped ? found[0] : candidates[candidates.indexOf(view.slot) + step];
  if (next === undefined) return;
  const hadFocus = $("classes").contains(document.activeElement);
  justTyped = false;
  choose(next);
  if (hadFocus) rowOf(next).firstChild.focus({ preventScroll: true });
}

function startSearch() {
  $("search").focus();
  $("search").select();
}

$("search").onfocus = () => bringUnderFigure($("chooser"));
$("search").oninput = () => {
  if (!$("search").value) return clearSearch();
  listClasses();
  justTyped = found[0] !== view.slot;
  $("classes").scrollTop = 0;
};
$("search").onkeydown = (event) => {
  if (event.key !== "Enter" || event.isComposing || !found.length) return;
  event.preventDefault();
  if (justTyped) stepClass(0);
  rowOf(view.slot).firstChild.focus({ preventScroll: true });
};
onKeys({ ArrowUp: () => stepClass(-1), ArrowDown: () => stepClass(1) }, ["\u2191", "\u2193"], data.columns);
onKeys({ "/": startSearch }, ["/"], "search");
onKeys({ Escape: clearSearch });

onView(({ newPhoto, newColumn }) => {
  const { maps, slot } = view;
  if (newPhoto) {
    $("classes").replaceChildren();
    Object.assign($("search"), { placeholder: `Search ${counted(maps.classes.length)} ${data.columns}`, hidden: maps.classes.length < 2 });
  }
  if (newPhoto || (newColumn && !found.includes(slot))) return clearSearch();
  listClasses();
  if (newColumn) {
    justTyped = false;
    revealChosen();
  }
});
