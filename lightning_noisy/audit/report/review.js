// The lists, the stage and their controls. Users' text enters the page only as text nodes.
// It follows decisions.js, and classes.js, sentences.js or masks.js, whose `task` says what a label is.
const PAGE = 48;
// In milliseconds, about the time that it takes to react to anything seen.
const REACTION = 250;
const COMMANDS = { a: "accept", k: "keep", d: "drop", s: "skip", u: "undo", z: "zoom", "/": "search", "=": "replace", ...task.commands };
const KEYS = [..."1234567890qwertyiopfghjlxcvbnm"].filter((letter) => !COMMANDS[letter]);
const byId = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const cards = [...byId("cards").children];
const search = byId("search");
const classKeys = choices.length > KEYS.length ? [] : choices.every((name) => /^\d$/.test(name)) ? choices : KEYS;
const classButtons = [];
// The queue and its filters. They live in the address, so that Back restores them.
let view = {};
let current;
let limit = PAGE;
// The answer that the stage shows as standing, and a new one that waits because it would replace another.
let onShow, waiting;
let clicks = {};

const sides = ["given", "suggested"].filter(byId);

// The spot check is never filtered, since its sample would no longer be random.
function listed() {
  const wanted = (place) => sides.every((side) => ["", String(rows[place][side])].includes(view[side]));
  return view.queue === SPOT ? queues[SPOT] : queues[view.queue].filter(wanted);
}

function nextOpen(after) {
  const [made, places] = [decisions(view.queue), listed()];
  const start = places.indexOf(after) + 1;
  return [...places.slice(start), ...places.slice(0, start)].find((place) => !made.has(place));
}

// The part of the example that its frame shows, or its name if there is nothing else to see.
function exampleEdges() {
  const content = byId("example").firstElementChild;
  const boxes = (content ? [content, byId("example")] : [byId("caption")]).map((part) => part.getBoundingClientRect());
  return [Math.max(...boxes.map((box) => box.top)), Math.min(...boxes.map((box) => box.bottom))];
}

// A tall example need only fill a quarter of the screen, so that the buttons below it can be reached.
function isOnScreen() {
  const [top, bottom] = exampleEdges();
  return Math.min(bottom, innerHeight) - Math.max(top, 0) >= Math.min(bottom - top - 1, innerHeight / 4);
}

function scrollToExample() {
  byId("review").scrollIntoView();
  if (byId("stage").getBoundingClientRect().bottom > innerHeight) byId("stage").scrollIntoView();
}

function moveTo(place) {
  current = place;
  waiting = undefined;
  search.value = "";
  redraw();
}

// A button that was just clicked stays under the pointer, unless that would hide the start of the example.
function redraw() {
  const { button } = clicks;
  const before = button?.getBoundingClientRect().top;
  // Space or Enter would press the same button again, for the next example.
  document.activeElement?.blur();
  draw();
  if (current === undefined) return;
  if (before && button.matches("button") && button.checkVisibility()) scrollBy(0, button.getBoundingClientRect().top - before);
  if (exampleEdges()[0] < 0 || !isOnScreen()) byId("stage").scrollIntoView();
}

function record(step) {
  changeLog(() => log.push(step));
  moveTo(nextOpen(current));
}

// Nothing is decided unseen, and no decision is replaced unseen.
function decide(label) {
  if (current === undefined || waiting) return;
  if (!isOnScreen()) return scrollToExample();
  load();
  const [step, lines] = [{ place: current, queue: view.queue, label }, corrections()];
  const before = answerOf(standing(current, lines));
  if ([undefined, onShow, answerOf(lineOf(step, lines))].includes(before)) return record(step);
  waiting = step;
  redraw();
}

function undo() {
  if (waiting) return moveTo(current);
  const step = changeLog(() => log.pop());
  if (!step) return;
  if (step.queue !== view.queue) go({ ...view, queue: step.queue });
  if (!listed().includes(step.place)) go({ queue: step.queue });
  moveTo(step.place);
}

function describe(step) {
  if (step.draft) return "edited, not confirmed";
  return step.withdrawn ? "left as it was decided" : step.label === null ? "dropped" : task.describe(step);
}

// The answer that a line gives about the current example.
function inWords(line) {
  return { drop: "dropped", redraw: "to be corrected in the data" }[line[3]] ?? task.inWords(line[4]);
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
    button.onclick = () => task.choose(label);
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
  const caption = cards[current].querySelector(blind ? ".name" : "figcaption").cloneNode(true);
  byId("example").scrollTop = 0;
  byId("skip").hidden = blind;
  task.drawStage(blind, caption, made.get(current));
  const lines = corrections();
  const line = standing(current, lines);
  const isShown = line && !blind && !waiting;
  onShow = isShown ? answerOf(line) : undefined;
  byId("standing").hidden = !isShown || line[5] === "unconfirmed";
  if (isShown) {
    const when = made.has(current) ? "Decided" : "Decided in an earlier round";
    const effect = line[5] === SPOT ? " Another answer takes it out of the spot check." : "";
    byId("standing").textContent = `${when}: ${inWords(line)}.${effect}`;
  }
  byId("conflict").hidden = !waiting;
  byId("choices").inert = Boolean(waiting);
  if (waiting) [byId("before").textContent, byId("after").textContent] = [line, lineOf(waiting, lines)].map(inWords);
  drawClasses();
}

function drawFilters() {
  byId("filters").hidden = view.queue === SPOT;
  byId("undecided").checked = view.undecided;
  if (view.queue === SPOT) return;
  for (const side of sides) {
    const counts = new Map(names[view[side]] === undefined ? [] : [[Number(view[side]), 0]]);
    for (const place of queues[view.queue]) counts.set(rows[place][side], (counts.get(rows[place][side]) ?? 0) + 1);
    const options = [...counts].sort((a, b) => a[0] - b[0]).map(([label, count]) => new Option(`${names[label]} (${count})`, label));
    byId(side).replaceChildren(byId(side).options[0], ...options);
    byId(side).value = view[side];
  }
}

// A step in words that give no answer of the spot check away.
function recall(step) {
  if (isBlind(step)) return step.draft || step.withdrawn ? describe(step) : (task.recall ?? describe)(step);
  return view.queue === SPOT ? `a step under ${step.queue}` : `${rows[step.place].id}, ${describe(step)}`;
}

function draw() {
  const [made, places, blind] = [decisions(view.queue), listed(), view.queue === SPOT];
  const edits = [...unconfirmed(SPOT), ...unconfirmed("suspects")];
  const steps = new Map([...made, ...unconfirmed(view.queue).map((step) => [step.place, step])]);
  const shown = blind ? [] : places.filter((place) => !(view.undecided && made.has(place)));
  for (const card of cards) card.hidden = true;
  shown.slice(0, limit).forEach((place, order) => {
    const card = Object.assign(cards[place], { hidden: false });
    card.style.order = order;
    card.className = [made.has(place) ? "decided" : "", place === current ? "current" : ""].join(" ");
    card.querySelector("output").textContent = steps.has(place) ? describe(steps.get(place)) : "";
  });
  for (const tab of document.querySelectorAll("[data-queue]")) {
    if (tab.matches("p")) tab.hidden = tab.dataset.queue !== view.queue;
    else tab.setAttribute("aria-pressed", tab.dataset.queue === view.queue);
  }
  const done = places.filter((place) => made.has(place)).length;
  Object.assign(byId("bar"), { max: places.length || 1, value: done });
  byId("progress").textContent = `${done} of ${places.length} decided`;
  const last = log.at(-1);
  byId("last").textContent = last ? `Last: ${recall(last)}` : "";
  byId("unconfirmed").hidden = !edits.length;
  byId("edits").textContent = new Set(edits.map((step) => step.place)).size;
  byId("resume").onclick = () => {
    go({ queue: edits[0].queue });
    moveTo(edits[0].place);
  };
  byId("stored").hidden = !isStored;
  byId("unstored").hidden = isStored;
  byId("undo").disabled = !log.length && !waiting;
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
  view = { queue, undecided: asked.has("undecided") };
  for (const side of sides) view[side] = Object.keys(names).includes(asked.get(side)) ? asked.get(side) : "";
  drawFilters();
  waiting = undefined;
  limit = PAGE;
  current = nextOpen();
  draw();
}

function go(wanted) {
  history.pushState(null, "", `#${new URLSearchParams(Object.entries(wanted).filter(([, value]) => value))}`);
  readAddress();
}

function download() {
  load();
  make("a", { href: URL.createObjectURL(correctionsFile()), download: data.fileName }).click();
  unsaved = false;
}

// An example that another tab has just decided makes way for the next.
function onStorage(event) {
  if (event.key !== key) return;
  const wasOpen = !decisions(view.queue).has(current);
  load();
  if (wasOpen && (current === undefined || decisions(view.queue).has(current))) [current, waiting] = [nextOpen(current)];
  if (waiting && !standing(current)) waiting = undefined;
  draw();
}

function zoom() {
  if (byId("zoomed").open) return byId("zoomed").close();
  byId("zoomed").replaceChildren(...[...byId("example").children].map((part) => part.cloneNode(true)));
  byId("zoomed").showModal();
}

// A double click counts once, since its second click would fall on an example that nobody has had time to see.
// That click is only held back: if a third follows, the reviewer is clicking fast, and every one counts.
function onClick(event) {
  const button = event.target.closest("#answers button, figure");
  if (!event.detail) return;
  if (!button) return void (clicks = {});
  // The page has moved another button under the pointer.
  if (button !== clicks.button && event.detail > 1) return event.stopPropagation();
  const goesOn = button === clicks.button && (event.detail > 2 || event.timeStamp - clicks.time < REACTION);
  const count = goesOn ? clicks.count + 1 : 1;
  const isOwed = goesOn && clicks.isHeld;
  clicks = { button, count, time: event.timeStamp, isHeld: event.detail === 2 && count === 2 };
  if (clicks.isHeld) event.stopPropagation();
  if (isOwed) button.click();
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
  const id = command ? "undo" : waiting && pressed === "k" ? "withdraw" : COMMANDS[pressed];
  const target = id ? byId(id) : classButtons[classKeys.indexOf(pressed)];
  if (!target?.checkVisibility() || target.closest("[inert]") || (byId("zoomed").open && id !== "zoom")) return;
  event.preventDefault();
  if (event.repeat) return;
  clicks = {};
  if (current !== undefined && !isOnScreen()) return scrollToExample();
  if (target === search) search.focus();
  else target.click();
}

for (const side of sides) byId(side).onchange = () => go({ ...view, [side]: byId(side).value });
for (const link of document.querySelectorAll("a[href^='#queue']")) {
  link.onclick = (event) => {
    event.preventDefault();
    const wanted = Object.fromEntries(new URLSearchParams(link.hash.slice(1)));
    go(wanted.queue === SPOT ? { ...view, ...wanted } : wanted);
    scrollToExample();
  };
}
for (const tab of document.querySelectorAll("button[data-queue]")) tab.onclick = () => go({ ...view, queue: tab.dataset.queue });
cards.forEach((card, place) => {
  card.onclick = () => {
    moveTo(place);
    scrollToExample();
  };
});
byId("undecided").onchange = () => go({ ...view, undecided: byId("undecided").checked });
byId("drop").onclick = () => decide(null);
byId("skip").onclick = () => moveTo(nextOpen(current));
byId("replace").onclick = () => record(waiting);
byId("withdraw").onclick = () => record({ ...waiting, withdrawn: true });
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
addEventListener("storage", onStorage);
addEventListener("click", onClick, true);
byId("tools").hidden = false;
task.start();
load();
readAddress();
