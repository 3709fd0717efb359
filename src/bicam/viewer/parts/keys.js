// The viewer's keys. Each does the same wherever the focus is, unless it types a letter there.

const keyActions = new Map();

// `actions` maps keys such as "Shift+ArrowUp" to functions. A key may get several.
function onKeys(actions, caps, hint) {
  for (const [key, action] of Object.entries(actions)) keyActions.set(key, [...(keyActions.get(key) ?? []), action]);
  if (hint) $("keys").append(element("span", {}, ...caps.map((cap) => element("kbd", {}, cap)), ` ${hint}`));
}

document.addEventListener("keydown", (event) => {
  // Control with Alt is AltGr, which types brackets on many keyboards.
  if ($("viewer").hidden || event.isComposing || event.metaKey || event.ctrlKey !== event.altKey) return;
  const isLetter = event.key.length === 1, isSideways = ["ArrowLeft", "ArrowRight"].includes(event.key);
  if (event.target.type === "search" && (isLetter || isSideways)) return;
  const shifted = !isLetter && (event.shiftKey || (isSideways && event.target === $("map")));
  const actions = keyActions.get(shifted ? `Shift+${event.key}` : event.key);
  if (!actions) return;
  event.preventDefault();
  for (const action of actions) action();
});

onKeys({
  "Shift+ArrowUp": () => movePin(-1, 0),
  "Shift+ArrowDown": () => movePin(1, 0),
  "Shift+ArrowLeft": () => movePin(0, -1),
  "Shift+ArrowRight": () => movePin(0, 1),
}, ["Shift", "arrows"], "patches");
if (data.photos.length > 1) onKeys({ "[": () => stepPhoto(-1), "]": () => stepPhoto(1) }, ["[", "]"], "photos");
onKeys({ Escape: () => compare(null) }, ["Esc"], data.columns === "words" ? "unpin" : "stop comparing, unpin");
onKeys({ Escape: () => adjust({ patch: null }) });
