// Going from photo to photo: the pager and the strip.

const stepPhoto = (step) => goToPhoto(view.number + step);

$("previous").onclick = () => stepPhoto(-1);
$("next").onclick = () => stepPhoto(1);
$("pager").hidden = $("strip").hidden = data.photos.length < 2;
$("strip").append(...data.photos.map(({ folder, name, jpeg }, number) =>
  element("button", { title: folder + name, tabIndex: -1, onclick: () => goToPhoto(number) },
    element("img", { loading: "lazy", src: jpegOf(jpeg), alt: name }))));

onView(({ newPhoto }) => {
  if (!newPhoto) return;
  const strip = $("strip");
  $("position").textContent = `${view.number + 1} / ${data.photos.length}`;
  [...strip.children].forEach((button, number) => button.setAttribute("aria-current", number === view.number));
  strip.scrollLeft = strip.children[view.number].offsetLeft - strip.clientWidth / 2;
});
