// The controls under the map.

$("show").oninput = (event) => adjust({ show: event.target.value === "both" ? null : event.target.value });
$("opacity").oninput = () => adjust({ opacity: Math.round(100 * $("opacity").value) });
$("clear").onclick = () => compare(null);

onView(() => {
  $("show").querySelector(`[value=${view.show}]`).checked = true;
  Object.assign($("opacity"), { value: view.opacity, disabled: view.show === "photo" });
  $("clear").hidden = view.rival === null;
});
