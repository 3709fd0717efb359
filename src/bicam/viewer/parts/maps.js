// The report's numbers and their drawing. Nothing here touches the page's controls.

function unpack(text, Kind) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < letters.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Kind(bytes.buffer);
}

// One photo's maps. A class is addressed by its slot: its place among the kept classes.
class Maps {
  constructor(photo) {
    this.cells = photo.shape[0] * photo.shape[1];
    for (const key of ["classes", "ranks"]) this[key] = unpack(photo[key], Int32Array);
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
  return total(1) && total(1) / total(-1);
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

function hasUnseen(photo, { width, height }) {
  return samples(photo, 0, height).includes(null) || samples(photo, 1, width).includes(null);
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

// The colours of the scale from end to end, as they look on white.
function scaleColours(palette, { show, opacity }) {
  const white = 255 * palette.grey[1];
  const mix = (colour, alpha) => `rgb(${colour.map((c) => Math.round(white * (1 - alpha) + c * alpha))})`;
  const colours = [mix(palette.hurts, opacity), mix(palette.helps, 0), mix(palette.helps, opacity)];
  return colours.slice(show === "helps" ? 1 : 0, show === "hurts" ? 2 : 3);
}
