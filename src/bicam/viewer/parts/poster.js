// The view as a PNG that stands alone: it says all that the page says about the map.

const POSTER = { width: 900, margin: 24, ink: "#1a1e24", faint: "#5d6775" };

// Lines that fit the poster in the pen's font. They break at a space where there is one.
function wrapped(pen, text) {
  const lines = [""];
  for (const letter of text) {
    let line = lines.pop() + letter;
    if (letter !== " " && pen.measureText(line).width > POSTER.width) {
      const cut = line.lastIndexOf(" ") + 1 || line.length - letter.length;
      lines.push(line.slice(0, cut));
      line = line.slice(cut);
    }
    lines.push(line);
  }
  return lines;
}

// Draw from top to bottom, and return the height that it took.
function drawPoster(pen) {
  const { width, margin, ink, faint } = POSTER, map = $("map");
  let y = margin;
  function write(text, size, colour, weight = "normal") {
    Object.assign(pen, { font: `${weight} ${size}px Inter, system-ui, sans-serif`, fillStyle: colour, textBaseline: "top" });
    for (const line of wrapped(pen, text)) {
      pen.fillText(line, margin, y);
      y += Math.round(1.4 * size);
    }
  }

  write($("question").textContent, 26, ink, "bold");
  for (const fact of $("facts").children) write(fact.textContent, 17, ink);
  const scale = width / Math.max(map.width, map.height), tall = Math.round(map.height * scale), wide = map.width * scale;
  pen.drawImage(map, margin + (width - wide) / 2, y + 10, wide, tall);
  y += tall + 24;
  if (view.show !== "photo") {
    const ramp = pen.createLinearGradient(margin, 0, margin + width, 0), colours = scaleColours(data.palette, view);
    colours.forEach((colour, stop) => ramp.addColorStop(stop / (colours.length - 1), colour));
    pen.fillStyle = ramp;
    pen.fillRect(margin, y, width, 12);
    const [low, high] = scaleEnds();
    pen.fillStyle = ink;
    pen.fillText(low, margin, y + 20);
    pen.fillText(high, margin + width - pen.measureText(high).width, y + 20);
    y += 52;
  }
  for (const note of notes(hasUnseen(view.photo, map))) write(note, 16, ink);
  write(`Photo: ${$("path").textContent}`, 15, faint);
  write(`Model: ${data.model}  \u00b7  Method: ${data.method}`, 15, faint);
  return y + margin / 2;
}

function poster() {
  const canvas = element("canvas", { width: POSTER.width + 2 * POSTER.margin }), pen = canvas.getContext("2d");
  canvas.height = drawPoster(pen);  // A first drawing, only to measure it.
  pen.fillStyle = "#fff";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  drawPoster(pen);
  return canvas;
}

function posterName() {
  const { photo, slot, rival, show } = view;
  const words = [photo.name.replace(/\.\w+$/, ""), nameOf(slot)];
  if (rival !== null) words.push("vs", nameOf(rival));
  if (show !== "both") words.push({ helps: WORDS.up, hurts: WORDS.down, photo: "photo" }[show]);
  return `${words.map((word) => [...word].slice(0, 40).join("")).join("-")}.png`;
}

$("save").onclick = () => element("a", { href: poster().toDataURL(), download: posterName() }).click();
