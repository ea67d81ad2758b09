// Conveniences only: every page works without them.

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

for (const each of all("[data-unscripted]")) each.remove();
for (const each of all("[data-scripted]")) each.hidden = false;
for (const form of all("form[data-instant]")) form.addEventListener("change", () => form.submit());

// After Back, a form that sets the view must say what is drawn, and not what was chosen on leaving.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const form of all("main form:not([method], [data-chooses])")) form.reset();
});

// Reloading the answer to a form then asks for the page, and does not send the form again.
for (const each of all("[data-address]")) history.replaceState(null, "", each.dataset.address);

// A board's tab is the address's fragment, which the way through an identity provider would lose.
for (const link of all("[data-keeps-tab]")) link.search += encodeURIComponent(location.hash);

// A second click would lose the answer to the first.
let sentAt = -Infinity;
addEventListener("pageshow", () => (sentAt = -Infinity));
addEventListener("submit", (event) => {
  if ((event.submitter?.getAttribute("formmethod") ?? event.target.method) !== "post") return;
  if (event.timeStamp - sentAt < 5000) event.preventDefault();
  else sentAt = event.timeStamp;
});

// The links that lead up to a list lead to it as it was last filtered.
// An address may name its workspace, where links have its id.
const WORKSPACE = /\/w\/[^/]+\//;
const byId = document.querySelector(".bar nav a")?.pathname.match(WORKSPACE)?.[0] ?? "$&";
const rememberView = () => sessionStorage.setItem(location.pathname.replace(WORKSPACE, byId), location.search);
const restoreViews = () => {
  rememberView();
  for (const link of all(".trail a, .bar nav a:not([aria-current])")) {
    if (!link.pathname.endsWith("/versions")) link.search = sessionStorage.getItem(link.pathname) ?? "";
  }
};
restoreViews();
addEventListener("pageshow", restoreViews);

for (const form of all("form[data-chooses]")) {
  const noun = form.dataset.chooses;
  const every = form.querySelector("[data-all]");
  const output = form.querySelector("output");
  if (!every) continue;
  const boxes = all("tbody [type=checkbox]", form);
  const withTicks = (address, ids) => {
    const url = new URL(address, location);
    url.searchParams.delete(noun);
    for (const id of ids) url.searchParams.append(noun, id);
    return url.search || "?";
  };
  // The address, and each link and form that changes the view, hold the ticks.
  const update = () => {
    const ids = new FormData(form).getAll(noun);
    history.replaceState(null, "", withTicks(location, ids));
    rememberView();
    for (const link of all('a[href^="?"]:not([data-clears])')) link.href = withTicks(link.href, ids);
    for (const other of all("main form:not([method], [data-chooses])")) {
      for (const old of all(`[name=${noun}]`, other)) old.remove();
      for (const value of ids) {
        other.append(Object.assign(document.createElement("input"), { type: "hidden", name: noun, value }));
      }
    }
    output.value = ids.length ? `${ids.length} ${noun}${ids.length > 1 ? "s" : ""} chosen` : `Select ${noun}s to see them together`;
    form.querySelector("[data-clears]").hidden = !ids.length;
    output.closest(".launcher").classList.toggle("idle", !ids.length);
    for (const button of all(".launcher button", form)) button.disabled = !ids.length;
    every.checked = boxes.every((box) => box.checked);
    every.indeterminate = !every.checked && boxes.some((box) => box.checked);
  };
  // What the ticks decide is fetched again, so that the page is the one that its address gives.
  let redrawing;
  const redraw = async () => {
    redrawing?.abort();
    const { signal } = (redrawing = new AbortController());
    const response = await fetch(location, { signal });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const part of all("[data-follows-ticks]")) {
      part.replaceChildren(...(fresh.getElementById(part.id)?.childNodes ?? []));
    }
  };
  every.hidden = false;
  form.addEventListener("change", (event) => {
    if (event.target === every) for (const box of boxes) box.checked = every.checked;
    update();
    if (event.target.type !== "checkbox" || !document.querySelector("[data-follows-ticks]")) return;
    redraw().catch((error) => error.name === "AbortError" || all("[data-follows-ticks]").forEach((part) => part.replaceChildren()));
  });
  form.addEventListener("click", (event) => {
    if (event.target.closest("a, input") || !getSelection().isCollapsed) return;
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
