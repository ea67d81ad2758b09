// Conveniences only: every page works without them.

for (const form of document.querySelectorAll("form[data-chooses]")) {
  const all = form.querySelector("[data-all]");
  if (!all) continue;
  const boxes = [...form.querySelectorAll("tbody [type=checkbox]")];
  const output = form.querySelector("output");
  const hint = output.value;
  const update = () => {
    const count = boxes.filter((box) => box.checked).length;
    output.value = count ? `${count} ${form.dataset.chooses}${count > 1 ? "s" : ""} chosen` : hint;
    form.querySelector("button").disabled = !count;
    all.checked = count === boxes.length;
    all.indeterminate = count > 0 && !all.checked;
  };
  all.hidden = false;
  form.addEventListener("change", (event) => {
    if (event.target === all) for (const box of boxes) box.checked = all.checked;
    update();
  });
  form.addEventListener("click", (event) => {
    if (event.target.closest("a, input")) return;
    event.target.closest("tbody tr")?.querySelector("[type=checkbox]").click();
  });
  addEventListener("pageshow", update);
}

// The clipboard exists only over HTTPS and on loopback.
for (const button of navigator.clipboard ? document.querySelectorAll("[data-copy]") : []) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.previousElementSibling.value);
    button.textContent = "Copied";
  });
}

for (const time of document.querySelectorAll("time[title]")) {
  time.title = new Date(time.dateTime).toLocaleString();
}

document.addEventListener("click", (event) => {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (!menu.contains(event.target)) menu.open = false;
  }
});
