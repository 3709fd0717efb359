// The page's state is its address, such as #photo=2&class=967, so a link, reload and Back restore
// it. Controls change nothing themselves: they call `go`, and the page is drawn from the address.

const readAddress = () => new URLSearchParams(location.hash.slice(1));
const addressListeners = [];
let address = readAddress();

// Call `listener` at once, and after each change.
function onAddress(listener) {
  addressListeners.push(listener);
  listener();
}

// Set some keys and keep the rest; null removes one. With `replace`, Back skips the old address.
function go(changes, { replace = false } = {}) {
  const before = String(address);
  for (const [key, value] of Object.entries(changes)) {
    if (value === null) address.delete(key);
    else address.set(key, value);
  }
  if (String(address) === before) return;
  // A notebook's frame has no address of its own, and its history is the notebook's.
  if (location.protocol !== "about:") {
    try {
      history[replace ? "replaceState" : "pushState"](null, "", new URL(`#${address}`, location.href));
    } catch (error) {
      if (error.name !== "SecurityError") throw error;  // As in a sandbox, or under a held key.
    }
  }
  for (const listener of addressListeners) listener();
}

// A key's whole number, or null if it has none: anyone may have edited the address.
function addressed(key) {
  return /^\d+$/.test(address.get(key)) ? Number(address.get(key)) : null;
}

addEventListener("hashchange", () => {
  address = readAddress();
  for (const listener of addressListeners) listener();
});
