// Keeps a page up to date. It fetches the page again and changes only the nodes that differ, so
// scrolling, focus, typing and open folds stay. A section that the reader is using waits for them.

const PAUSE_MS = 2000;
const LONGEST_PAUSE_MS = 30000;
const TIMEOUT_MS = 60000;

const page = document.querySelector("[data-follows]");
const warning = document.querySelector("[data-unfollowed]");

function isInUse(section) {
  const selection = getSelection();
  if (!selection.isCollapsed && selection.getRangeAt(0).intersectsNode(section)) return true;
  if (section.querySelector("[role=status]")) return true; // A fresh page would not say it again.
  // A tail is laid out from its end, so it has a negative `scrollTop` once it is scrolled back.
  return [...section.querySelectorAll("[data-tail]")].some((each) => each.scrollTop < -4);
}

function merge(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // A form that is being filled in keeps its choices, and what it says was there before.
  if (old.matches("details[open]") && old.querySelector("form")) return;
  const names = new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()]);
  names.delete("open");
  for (const name of names) {
    const value = fresh.getAttribute(name);
    if (value === null) old.removeAttribute(name);
    else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
  }
  const key = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const unmatched = new Map();
  for (const child of old.childNodes) {
    if (!unmatched.has(key(child))) unmatched.set(key(child), []);
    unmatched.get(key(child)).push(child);
  }
  const children = [...fresh.childNodes].map((child) => {
    const match = unmatched.get(key(child))?.shift();
    if (match) merge(match, child);
    return match ?? child;
  });
  for (const child of [...unmatched.values()].flat()) child.remove();
  if (children.every((child, at) => child === old.childNodes[at])) return;
  // Moving an element would lose its focus and its scroll position, so the rest move around it.
  let next = old.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else old.insertBefore(child, next);
  }
}

// Returns what to tell the reader if the page could not be brought up to date.
async function update() {
  const response = await fetch(location.pathname + location.search, {
    headers: { "If-None-Match": page.dataset.follows },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.status === 304) return "";
  if (response.status === 401) return "Your login has ended. Reload the page to log in again.";
  if ([403, 404].includes(response.status)) return "This trial was deleted, or you can no longer see it.";
  const answer = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = answer.querySelector("[data-follows]");
  if (!fresh) throw new Error(response.statusText);
  for (const time of fresh.querySelectorAll("time[title]")) time.title = new Date(time.dateTime).toLocaleString();
  const sections = [...page.children];
  const free = sections.filter((each) => !isInUse(each));
  for (const section of free) merge(section, answer.getElementById(section.id));
  page.dataset.follows = free.length < sections.length ? "" : fresh.dataset.follows;
  document.title = answer.title;
  return "";
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const shown = () => new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));

for (let pause = PAUSE_MS; ; ) {
  await sleep(pause);
  if (document.hidden) await shown();
  const began = performance.now();
  const problem = await update().catch(() => "The server is unreachable, so this page may be out of date.");
  warning.hidden = !problem;
  if (warning.textContent !== problem) warning.textContent = problem;
  // A page that is slow to make is asked for less often.
  pause = Math.min(LONGEST_PAUSE_MS, problem ? pause * 1.5 : Math.max(PAUSE_MS, 4 * (performance.now() - began)));
}
