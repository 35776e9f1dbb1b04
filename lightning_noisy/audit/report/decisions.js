"use strict";
// What a reviewer has done, and the lines of corrections that it comes to.
const SPOT = "spot check";
const data = JSON.parse(document.getElementById("data").textContent);
// The choices are what the class buttons offer.
const { key, names, choices = names, rows, queues, header, earlier } = data;
// Every step in turn, as { place, queue, label }. A label of null drops the example. A step is a decision unless it is
// `withdrawn` in favour of an earlier one, or is a `draft`; a draft with edits of the reviewer's is also `unconfirmed`.
let log = [];
// Whether the browser keeps the log, and if not, whether it has changed since the last download.
let isStored = true;
let unsaved = false;

function load() {
  try {
    if (isStored) log = JSON.parse(localStorage.getItem(key)) ?? [];
  } catch {
    isStored = false;
  }
}

// Another tab may have changed the log since this one read it.
function changeLog(change) {
  load();
  const result = change();
  try {
    localStorage.setItem(key, JSON.stringify(log));
  } catch {
    isStored = false;
    unsaved = true;
  }
  return result;
}

const isBlind = (step) => step.queue === SPOT;
const leavesOut = (line) => ["drop", "redraw"].includes(line[3]);
const answerOf = (line) => line && (leavesOut(line) ? line[3] : `label ${line[4]}`);
const nameOf = (line) => JSON.stringify([line[0] || line[1], line[6]]);
const nameAt = (place) => nameOf(Object.assign([String(rows[place].index)], { 6: rows[place].tag }));

// The places of the cards about each example. With several labels there may be one for each.
const siblings = new Map(rows.map((row) => [row.index, []]));
rows.forEach((row, place) => siblings.get(row.index).push(place));

// By place, the last decision. The spot check counts only its own, so that its sample stays random.
function decisions(queue) {
  const made = new Map();
  const counts = (step) => !step.draft && (queue === SPOT ? isBlind(step) : !step.withdrawn);
  for (const step of log.filter(counts)) {
    for (const place of siblings.get(rows[step.place].index)) {
      if (step.label === null) made.set(place, step);
      else if (made.get(place)?.label === null) made.delete(place);
    }
    made.set(step.place, step);
  }
  return made;
}

// By place, the last draft that no decision has followed. The spot check has its own, which no suggestion has touched.
function drafts(queue) {
  const found = new Map();
  for (const step of log) {
    const isOfList = isBlind(step) === (queue === SPOT);
    if (step.draft && isOfList) found.set(step.place, step);
    else if (!step.draft && (isOfList || (isBlind(step) && !step.withdrawn))) found.delete(step.place);
  }
  return found;
}

const unconfirmed = (queue) => [...drafts(queue).values()].filter((step) => step.unconfirmed);

function lineOf(step, lines) {
  const { index, id, tag } = rows[step.place];
  // The label as it was first given, which an earlier round may have corrected.
  const given = lines.get(nameAt(step.place))?.[2] ?? task.given(step.place);
  const outcome = step.label === null ? ["drop", ""] : task.outcome(step, given);
  return [String(index), id, given, ...outcome, step.draft ? "unconfirmed" : step.queue, ...(tag === undefined ? [] : [tag])];
}

// For a label that only the data can correct: its `cell` is written if it has changed there since it was first given.
function outcomeInData({ place, label }, firstGiven) {
  const { cell = "" } = rows[place];
  return [label, cell === firstGiven ? "" : cell];
}

// By name, the lines of earlier rounds and of this one. A line is of the spot check only while it has the blind answer.
function corrections() {
  const lines = new Map(earlier.map((line) => [nameOf(line), line]));
  const blind = new Map([...lines].filter(([, line]) => line[5] === SPOT));
  const asked = new Set();
  for (const step of [...log.filter((step) => !step.draft && !step.withdrawn), ...unconfirmed("suspects")]) {
    const name = nameAt(step.place);
    // Stored logs may have a second answer under the spot check's name, which was given with the label showing.
    const line = lineOf(isBlind(step) && asked.has(name) ? { ...step, queue: "suspects" } : step, lines);
    if (line[5] === SPOT) {
      asked.add(name);
      blind.set(name, line);
    }
    for (const other of siblings.get(rows[step.place].index).map(nameAt)) {
      if (lines.get(other)?.[3] === "drop") lines.delete(other);
    }
    lines.set(name, answerOf(blind.get(name)) === answerOf(line) ? blind.get(name) : line);
  }
  return lines;
}

// The line that a decision about this card would replace.
function standing(place, lines = corrections()) {
  const ofExample = siblings.get(rows[place].index).map((other) => lines.get(nameAt(other)));
  return ofExample.find((line) => line?.[3] === "drop") ?? lines.get(nameAt(place));
}

function correctionsFile() {
  const lines = corrections();
  for (const step of unconfirmed(SPOT)) if (!standing(step.place, lines)) lines.set(nameAt(step.place), lineOf(step, lines));
  const quote = (cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const ordered = [...lines.values()].sort((a, b) => a[0] - b[0]);
  const text = [header, ...ordered].map((line) => `${line.map(quote).join(",")}\r\n`).join("");
  // Excel needs the byte order mark to read UTF-8.
  return new Blob(["\ufeff", text], { type: "text/csv;charset=utf-8" });
}
