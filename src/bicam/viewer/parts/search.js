// Finding classes by name.

const fold = (text) => text.normalize("NFKC").toLowerCase().replaceAll("_", " ").replace(/\s+/g, " ").trim();
const searchable = data.names.map((name, index) => {
  const whole = [name, data.short[index]].map(fold), text = whole.join(" ");
  const synonyms = data.synonyms ? whole.flatMap((spelling) => spelling.split(",").map(fold)) : [];
  return { whole, synonyms, text, words: text.split(/[^\p{L}\p{N}]+/u) };
});

// The slots that hold every word of the query: exact names first, and equals in their own order.
function search(query, classes) {
  const wanted = fold(query), parts = wanted.split(" ");
  if (!wanted) return [...classes.keys()];
  const fits = [
    ({ whole }) => whole.includes(wanted),
    ({ synonyms }) => synonyms.includes(wanted),
    ({ words }) => parts.every((part) => words.includes(part)),
    ({ words }) => parts.every((part) => words.some((word) => word.startsWith(part))),
    ({ text }) => parts.every((part) => text.includes(part)),
  ];
  return Array.from(classes, (index, slot) => ({ slot, fit: fits.findIndex((test) => test(searchable[index])) }))
    .filter(({ fit }) => fit >= 0)
    .sort((a, b) => a.fit - b.fit)
    .map(({ slot }) => slot);
}
