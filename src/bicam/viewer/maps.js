// The report's numbers and their drawing. Nothing here touches the page's controls.

function unpack(text, Kind) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < letters.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Kind(bytes.buffer);
}

// One photo's maps. A class is addressed by its slot: its rank among the kept classes.
class Maps {
  constructor(photo) {
    this.cells = photo.shape[0] * photo.shape[1];
    this.classes = unpack(photo.classes, Int32Array);
    this.values = unpack(photo.values, Uint8Array);
    for (const key of ["chances", "scales"]) this[key] = unpack(photo[key], Float32Array);
  }

  // Three bytes hold the class's value (part 0) and its contrast with the top class (part 1).
  at(slot, cell, part = 0) {
    const bytes = this.values, i = 3 * (slot * this.cells + cell);
    const both = bytes[i] | (bytes[i + 1] << 8) | (bytes[i + 2] << 16);
    return (((both >> (12 * part)) & 4095) - 2048) * this.scales[2 * slot + part];
  }

  map(slot, rival) {
    return Float64Array.from({ length: this.cells }, (_, cell) =>
      rival === null ? this.at(slot, cell) : this.at(slot, cell, 1) - this.at(rival, cell, 1));
  }

  // The classes that a patch helps (sign 1) or hurts (sign -1) most.
  strongest(cell, sign, count) {
    return Array.from(this.classes, (_, slot) => ({ slot, value: this.at(slot, cell) }))
      .filter(({ value }) => value * sign > 0)
      .sort((a, b) => (b.value - a.value) * sign)
      .slice(0, count);
  }
}

function colourLimit(values, percentile) {
  const sizes = values.map(Math.abs).sort();
  const rank = ((sizes.length - 1) * percentile) / 100, below = Math.floor(rank);
  return sizes[below] + (sizes[Math.ceil(rank)] - sizes[below]) * (rank - below) || sizes.at(-1) || 1;
}

function positiveToNegative(values) {
  const total = (sign) => values.reduce((sum, value) => sum + Math.max(sign * value, 0), 0);
  return total(1) / (total(-1) + 1e-8);
}

// For each pixel along an axis: its two nearest cells and the second's share; null where unseen.
function samples(photo, axis, pixels) {
  const cells = photo.shape[axis];
  return Array.from({ length: pixels }, (_, pixel) => {
    const at = ((pixel + 0.5) * photo.size[axis]) / pixels, offset = at - photo.grid[axis];
    if (at < photo.seen[axis] || at > photo.seen[axis] + photo.seen[axis + 2]) return null;
    const cell = Math.min(Math.max((offset / photo.grid[axis + 2]) * cells - 0.5, 0), cells - 1);
    return [Math.floor(cell), Math.ceil(cell), cell - Math.floor(cell)];
  });
}

// `values` are already divided by the colour limit. At low opacity the photo's colours return.
function overlay(source, photo, values, { show, opacity }, palette) {
  const { width, height, data } = source;
  const result = new ImageData(width, height), out = result.data;
  const down = samples(photo, 0, height), across = samples(photo, 1, width), cols = photo.shape[1];
  const [black, white] = palette.grey, faded = Math.min(1, opacity * 4);
  const lowest = show === "helps" ? 0 : -1, highest = show === "hurts" ? 0 : 1;
  for (let y = 0, at = 0; y < height; y++) {
    const row = down[y];
    const line = row && Array.from({ length: cols }, (_, col) =>
      values[row[0] * cols + col] * (1 - row[2]) + values[row[1] * cols + col] * row[2]);
    for (let x = 0; x < width; x++, at += 4) {
      const col = across[x];
      let grey = 255 * black + (white - black) * (0.299 * data[at] + 0.587 * data[at + 1] + 0.114 * data[at + 2]);
      let strength = 0;
      if (row && col) {
        strength = Math.min(Math.max(line[col[0]] * (1 - col[2]) + line[col[1]] * col[2], lowest), highest);
      } else {
        grey = 0.45 * grey + ((x + y) % 8 ? 140 : 85);
      }
      const colour = strength > 0 ? palette.helps : palette.hurts, alpha = opacity * Math.abs(strength);
      for (let c = 0; c < 3; c++) {
        out[at + c] = (grey * faded + data[at + c] * (1 - faded)) * (1 - alpha) + colour[c] * alpha;
      }
      out[at + 3] = 255;
    }
  }
  return result;
}

// The colours of the scale's two ends and its middle, as they look on white.
function scaleColours(palette, opacity) {
  const white = 255 * palette.grey[1];
  const mix = (colour, alpha) => `rgb(${colour.map((c) => Math.round(white * (1 - alpha) + c * alpha))})`;
  return [mix(palette.hurts, opacity), mix(palette.helps, 0), mix(palette.helps, opacity)];
}

// The current view as a picture that stands alone: question, map and scale.
function poster(map, { question, facts, low, high }, colours) {
  const canvas = document.createElement("canvas"), pen = canvas.getContext("2d");
  const scale = 900 / Math.max(map.width, map.height), tall = map.height * scale, wide = map.width * scale;
  canvas.width = 948;
  canvas.height = tall + 170;
  pen.fillStyle = "#fff";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(map, 24 + (900 - wide) / 2, 92, wide, tall);
  const ramp = pen.createLinearGradient(24, 0, 924, 0);
  colours.forEach((colour, stop) => ramp.addColorStop(stop / 2, colour));
  pen.fillStyle = ramp;
  pen.fillRect(24, tall + 108, 900, 12);
  for (const [text, x, y, size, align] of [
    [question, 24, 46, "bold 26px", "left"], [facts, 24, 74, "16px", "left"],
    [low, 24, tall + 146, "16px", "left"], [high, 924, tall + 146, "16px", "right"],
  ]) {
    Object.assign(pen, { font: `${size} Inter, system-ui, sans-serif`, textAlign: align, fillStyle: "#1a1e24" });
    pen.fillText(text, x, y, 900);
  }
  return canvas;
}
