// A vision-language model's answer, in which the user clicks the word that the map explains.

const explained = unpack(data.photos[0].classes, Int32Array);  // Each slot's word.
const inOrder = explained.toSorted();
const aboutWord = (word) => `${percent(data.chances[word])}, ${data.times[word]} with the photo`;

function wordButton(text, word) {
  const strength = data.dependence[word] / data.palette.dependence;
  const colour = strength > 0 ? data.palette.helps : data.palette.hurts;
  const hasMap = explained.includes(word);
  return element("button", {
    word, disabled: !hasMap, title: aboutWord(word) + (hasMap ? "" : "; not mapped"),
    style: `background: rgba(${colour}, ${0.6 * Math.min(Math.abs(strength), 1)})`,
    onclick: () => go({ class: word }),
  }, text);
}

$("chooser").append(
  element("h2", { id: "asked", dir: "auto" }, data.question),
  element("p", { id: "answer", dir: "auto" }, ...data.pieces.map(([text, word]) => (word === null ? text : wordButton(text, word)))),
  element("p", { className: "faint" }, "Click a word. Red words are likelier with the photo than without it, and blue ones less likely."));

function stepWord(step) {
  const next = inOrder[inOrder.indexOf(explained[view.slot]) + step];
  if (next !== undefined) go({ class: next });
}

onKeys({ ArrowLeft: () => stepWord(-1), ArrowRight: () => stepWord(1) }, ["\u2190", "\u2192"], "words");
onKeys({ ArrowUp: () => stepWord(-1), ArrowDown: () => stepWord(1) });

onView(({ newColumn }) => {
  const word = explained[view.slot], list = $("answer"), buttons = [...list.children];
  for (const button of buttons) button.setAttribute("aria-pressed", button.word === word);
  $("facts").firstChild.lastChild.textContent = ` ${aboutWord(word)}`;
  if (!newColumn) return;
  if (list.contains(document.activeElement)) buttons[word].focus({ preventScroll: true });
  scrollWithin(list, buttons[word]);
});

// It opens on the word that depends most on the photo. Two words have no contrast.
onAddress(() => {
  address.delete("versus");
  if (!explained.includes(addressed("class"))) address.set("class", data.opening);
  openView();
});
