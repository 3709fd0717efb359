// The heading, the map over its photo, and its scale.

let pixels = null;  // The photo's, once it is decoded.

async function decodePhoto() {
  const { photo } = view, image = element("img", { src: jpegOf(photo.jpeg) });
  pixels = null;
  $("map").setAttribute("aria-busy", true);
  await image.decode();
  if (photo !== view.photo) return;
  Object.assign($("map"), { width: image.width, height: image.height });
  $("picture").style.setProperty("--aspect", image.width / image.height);
  const pen = $("map").getContext("2d");
  pen.drawImage(image, 0, 0);
  pixels = pen.getImageData(0, 0, image.width, image.height);
  paintMap();
  $("map").removeAttribute("aria-busy");
}

function paintMap() {
  const { photo, values, limit, show } = view;
  const picture = show === "photo" ? pixels : overlay(pixels, photo, values.map((v) => v / limit), view, data.palette);
  $("map").getContext("2d").putImageData(picture, 0, 0);
  $("notes").textContent = notes(hasUnseen(photo, pixels)).join(" ");
}

// In one column, a card may be out of sight when it is needed.
function bringUnderFigure(card) {
  if (getComputedStyle($("figure")).position === "sticky") card.scrollIntoView({ block: "nearest" });
}

onView(({ newPhoto }) => {
  const { photo, slot, rival, show } = view;
  const tone = (className, at) => element("span", { className }, nameOf(at));
  const contrast = rival === null ? [] : [WORDS.against, tone("hurts", rival)];
  $("question").replaceChildren(WORDS.asking, tone("helps", slot), ...contrast, "?");
  $("facts").replaceChildren(...facts().map(([title, figures]) => element("li", {}, element("b", {}, title), ` ${figures}`)));
  $("path").textContent = photo.folder + photo.name;
  [$("low").textContent, $("high").textContent] = scaleEnds();
  $("bar").style.background = `linear-gradient(90deg, ${scaleColours(data.palette, view)})`;
  $("legend").style.visibility = show === "photo" ? "hidden" : "";
  if (newPhoto) decodePhoto();
  else if (pixels) paintMap();
});
