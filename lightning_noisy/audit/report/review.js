"use strict";
// A reviewer's queues and decisions. Users' text enters the page only as text nodes.
// It follows classes.js, sentences.js or masks.js, whose `task` says what a label is and how to decide about it.
const PAGE = 48;
const SPOT = "spot check";
const COMMANDS = { a: "accept", k: "keep", d: "drop", s: "skip", u: "undo", z: "zoom", "/": "search", ...task.commands };
const KEYS = [..."1234567890qwertyiopfghjlxcvbnm"].filter((letter) => !COMMANDS[letter]);
const byId = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const data = JSON.parse(byId("data").textContent);
// The choices are what the class buttons offer.
const { key, names, choices = names, rows, queues, header, earlier } = data;
const cards = [...byId("cards").children];
const search = byId("search");
const classKeys = choices.length > KEYS.length ? [] : choices.every((name) => /^\d$/.test(name)) ? choices : KEYS;
const classButtons = [];
// Every decision in turn, as { place, queue, label }. A label of null drops the row.
let log = [];
// The queue and its filters. They live in the address, so that Back restores them.
let view = {};
let current;
let limit = PAGE;
let unsaved = false;

function load() {
  try {
    log = JSON.parse(localStorage.getItem(key)) ?? [];
  } catch {
    // Storage is switched off, so decisions last as long as the page.
  }
}

function save() {
  try {
    localStorage.setItem(key, JSON.stringify(log));
  } catch {
    unsaved = true;
  }
}

// The last decision about each row. Only a blind one counts for the spot check, and it overrules any other.
function decisions(queue) {
  const blind = log.filter((made) => made.queue === SPOT);
  return new Map((queue === SPOT ? blind : [...log, ...blind]).map((made) => [made.place, made]));
}

function listed() {
  const wanted = (place) => ["given", "suggested"].every((side) => ["", String(rows[place][side])].includes(view[side]));
  return queues[view.queue].filter(wanted);
}

function nextOpen(after) {
  const [made, places] = [decisions(view.queue), listed()];
  const start = places.indexOf(after) + 1;
  return [...places.slice(start), ...places.slice(0, start)].find((place) => !made.has(place));
}

function decide(label) {
  if (current === undefined) return;
  log.push({ place: current, queue: decisions(SPOT).has(current) ? SPOT : view.queue, label });
  save();
  current = nextOpen(current);
  search.value = "";
  // Space or Enter would press the same button again, for the next example.
  document.activeElement?.blur();
  draw();
}

function undo() {
  const made = log.pop();
  if (!made) return;
  save();
  if (made.queue !== view.queue || !listed().includes(made.place)) go({ queue: made.queue });
  current = made.place;
  draw();
}

function describe(made) {
  return made.label === null ? "dropped" : task.describe(made);
}

function matchingClasses() {
  const text = search.value.trim().toLowerCase();
  const found = [...choices.keys()].filter((label) => choices[label].toLowerCase().includes(text));
  const exact = found.filter((label) => choices[label].toLowerCase() === text);
  return { shown: [...new Set([...exact, ...found])], only: [exact, found].find((some) => some.length === 1)?.[0] };
}

function drawClasses() {
  if (!byId("classes")) return;
  const shown = matchingClasses().shown.slice(0, KEYS.length);
  for (const label of shown.filter((label) => !classButtons[label])) {
    const button = (classButtons[label] = make("button", { title: choices[label] }));
    const hint = classKeys !== choices && classKeys[label];
    if (hint) button.append(make("kbd", { textContent: hint }));
    button.append(choices[label]);
    button.dataset.label = label;
    button.onclick = once(() => task.choose(label));
  }
  const buttons = shown.map((label) => classButtons[label]);
  const children = [...byId("classes").children];
  if (buttons.length !== children.length || buttons.some((button, at) => button !== children[at])) {
    byId("classes").replaceChildren(...buttons);
  }
}

function drawStage(made) {
  const blind = view.queue === SPOT;
  byId("stage").hidden = current === undefined;
  if (current === undefined) return;
  const caption = cards[current].querySelector(blind ? ".id" : "figcaption").cloneNode(true);
  byId("example").scrollTop = 0;
  byId("skip").hidden = blind;
  task.drawStage(blind, caption, made.get(current));
  if (made.has(current)) byId("caption").append(`Decided: ${describe(made.get(current))}`);
  drawClasses();
}

function draw() {
  const [made, places, blind] = [decisions(view.queue), listed(), view.queue === SPOT];
  const shown = blind ? [] : places.filter((place) => !(view.undecided && made.has(place)));
  for (const card of cards) card.hidden = true;
  shown.slice(0, limit).forEach((place, order) => {
    const card = Object.assign(cards[place], { hidden: false });
    card.style.order = order;
    card.className = [made.has(place) ? "decided" : "", place === current ? "current" : ""].join(" ");
    card.querySelector("output").textContent = made.has(place) ? describe(made.get(place)) : "";
  });
  for (const tab of document.querySelectorAll("[data-queue]")) {
    if (tab.matches("p")) tab.hidden = tab.dataset.queue !== view.queue;
    else tab.setAttribute("aria-pressed", tab.dataset.queue === view.queue);
  }
  const done = places.filter((place) => made.has(place)).length;
  Object.assign(byId("bar"), { max: places.length || 1, value: done });
  byId("progress").textContent = `${done} of ${places.length} decided`;
  const last = log.at(-1);
  const recalled = last && (last.queue === SPOT ? (task.recall ?? describe)(last) : `${rows[last.place].id}, ${describe(last)}`);
  byId("last").textContent = last ? `Last: ${recalled}` : "";
  byId("filters").hidden = view.queue !== "suspects";
  byId("undo").disabled = !log.length;
  byId("download").disabled = !log.length && !earlier.length;
  byId("more").hidden = shown.length <= limit;
  byId("none").hidden = places.length > 0;
  const differing = places.map((place) => made.get(place)).filter((decision) => decision && decision.label !== null && task.differs(decision));
  byId("differing").textContent = differing.length;
  byId("finished").hidden = !places.length || current !== undefined;
  drawStage(made);
}

function readAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const queue = Object.hasOwn(queues, asked.get("queue")) ? asked.get("queue") : "suspects";
  view = { queue, given: "", suggested: "", undecided: queue === "suspects" && asked.has("undecided") };
  byId("undecided").checked = view.undecided;
  for (const side of ["given", "suggested"].filter(byId)) {
    byId(side).value = queue === "suspects" ? (asked.get(side) ?? "") : "";
    byId(side).value = view[side] = byId(side).value;
  }
  limit = PAGE;
  current = nextOpen();
  draw();
}

function go(wanted) {
  history.pushState(null, "", `#${new URLSearchParams(Object.entries(wanted).filter(([, value]) => value))}`);
  readAddress();
}

function download() {
  const nameOf = (line) => JSON.stringify([line[0], line[6]]);
  const lines = new Map(earlier.map((line) => [nameOf(line), line]));
  for (const made of decisions().values()) {
    const { index, id, tag } = rows[made.place];
    const line = [String(index), id, "", "", "", made.queue, ...(tag === undefined ? [] : [tag])];
    // The label as it was first given, which an earlier round may have corrected.
    line[2] = lines.get(nameOf(line))?.[2] ?? task.given(made.place);
    [line[3], line[4]] = made.label === null ? ["drop", ""] : task.outcome(made, line[2]);
    lines.set(nameOf(line), line);
  }
  const quote = (cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const ordered = [...lines.values()].sort((a, b) => a[0] - b[0]);
  const text = [header, ...ordered].map((line) => `${line.map(quote).join(",")}\r\n`).join("");
  // Excel needs the byte order mark to read UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv;charset=utf-8" }));
  make("a", { href, download: "corrections.csv" }).click();
  unsaved = false;
}

function zoom() {
  if (byId("zoomed").open) return byId("zoomed").close();
  byId("zoomed").replaceChildren(...[...byId("example").children].map((part) => part.cloneNode(true)));
  byId("zoomed").showModal();
}

// The second click of a double click would fall on the next example.
function once(action) {
  return (event) => event.detail > 1 || action();
}

function onKey(event) {
  const pressed = event.key.toLowerCase();
  if (event.target === search) {
    const { only } = matchingClasses();
    if (pressed === "enter" && !event.isComposing && search.value.trim() && only !== undefined) task.choose(only);
    if (pressed === "escape") search.blur();
    return;
  }
  const command = event.ctrlKey || event.metaKey;
  if (event.altKey || (command && (pressed !== "z" || event.shiftKey))) return;
  // Enter on a focused control belongs to that control.
  if (pressed === "enter" && event.target.matches("a, button, input")) return;
  const id = command ? "undo" : COMMANDS[pressed];
  const target = id ? byId(id) : classButtons[classKeys.indexOf(pressed)];
  if (!target?.checkVisibility() || (byId("zoomed").open && id !== "zoom")) return;
  event.preventDefault();
  if (event.repeat) return;
  // Nothing is decided unseen.
  const { top, bottom } = byId("stage").getBoundingClientRect();
  const middle = (top + bottom) / 2;
  if (current !== undefined && (middle < 0 || middle > innerHeight)) return byId("review").scrollIntoView();
  if (target === search) search.focus();
  else target.click();
}

for (const side of ["given", "suggested"].filter(byId)) {
  const counts = new Map();
  for (const place of queues.suspects) counts.set(rows[place][side], (counts.get(rows[place][side]) ?? 0) + 1);
  const ordered = [...counts].sort((a, b) => a[0] - b[0]);
  byId(side).append(...ordered.map(([label, count]) => new Option(`${names[label]} (${count})`, label)));
  byId(side).onchange = () => go({ ...view, [side]: byId(side).value });
}
for (const link of document.querySelectorAll("a[href^='#queue']")) {
  link.onclick = (event) => {
    event.preventDefault();
    go(Object.fromEntries(new URLSearchParams(link.hash.slice(1))));
    byId("review").scrollIntoView();
  };
}
for (const tab of document.querySelectorAll("button[data-queue]")) tab.onclick = () => go({ queue: tab.dataset.queue });
cards.forEach((card, place) => {
  card.onclick = once(() => {
    current = place;
    draw();
    byId("review").scrollIntoView();
  });
});
byId("undecided").onchange = () => go({ ...view, undecided: byId("undecided").checked });
byId("drop").onclick = once(() => decide(null));
byId("skip").onclick = () => {
  current = nextOpen(current);
  draw();
};
byId("more").onclick = () => {
  limit += PAGE;
  draw();
};
byId("undo").onclick = undo;
byId("download").onclick = download;
byId("zoom").onclick = byId("zoomed").onclick = zoom;
search.hidden = choices.length <= KEYS.length;
search.oninput = drawClasses;
addEventListener("keydown", onKey);
addEventListener("popstate", readAddress);
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
// Another tab with the same report must not overwrite this one's decisions.
addEventListener("storage", () => {
  load();
  draw();
});
byId("tools").hidden = false;
task.start();
load();
readAddress();
