// The page's data and its elements. Labels and file names reach the page only as text nodes.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const jpegOf = (jpeg) => `data:image/jpeg;base64,${jpeg}`;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// This scrolls the list alone, where scrollIntoView would also move a notebook around it.
function scrollWithin(list, { offsetTop, offsetHeight }) {
  list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, offsetTop + offsetHeight - list.clientHeight));
}

$("about").textContent = $("about").title = [data.model, data.method, data.task].join("  \u00b7  ");
