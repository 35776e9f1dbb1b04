// For review.js: a label is a class number for each word. Of a sentence shown only in part, it is "keep" or "redraw".
const same = (first, second) => String(first) === String(second);
// The tags on the stage, those that they started from, and both ends of the selected words.
let draft, base, anchor, head;
// The example and the list in which those words were selected.
let selectedIn;

// As Tagset.spans does.
function findSpans(tags) {
  const spans = [];
  let isOpen = false;
  tags.forEach((tag, place) => {
    const [kind, opens, closes] = data.tagset.roles[tag];
    if (kind !== null && isOpen && !opens && spans.at(-1).kind === kind) spans.at(-1).end = place + 1;
    else if (kind !== null) spans.push({ start: place, end: place + 1, kind });
    isOpen = kind !== null && !closes;
  });
  return spans;
}

// As Tagset.write does.
function writeSpans(spans, length) {
  const tags = Array(length).fill(data.tagset.outside);
  for (const { start, end, kind } of spans) {
    const [first, inner, last, only, adjoining] = data.tagset.tags[kind];
    tags.fill(inner, start, end);
    tags[end - 1] = last;
    tags[start] = end - start === 1 ? only : first;
    if (adjoining !== null && spans.some((other) => other.end === start && other.kind === kind)) tags[start] = adjoining;
  }
  return tags;
}

// Choice 0 unmarks the words. What is left of an entity on either side stays an entity.
function marked(tags, start, end, choice) {
  const cut = (span) => [{ ...span, end: Math.min(span.end, start) }, { ...span, start: Math.max(span.start, end) }];
  const rest = findSpans(tags).flatMap(cut).filter((span) => span.start < span.end);
  return writeSpans(choice ? [...rest, { start, end, kind: choice - 1 }] : rest, tags.length);
}

function cellOf(tags) {
  const tagNames = tags.map((tag) => names[tag]);
  const cell = names.some((name) => /^$|\s/.test(name)) ? JSON.stringify(tagNames) : tagNames.join(" ");
  // As escape_formula does.
  return /^[=+@-]/.test(cell) && !/^[+-](\d+\.?\d*|\.\d+)$/.test(cell) ? `'${cell}` : cell;
}

function tagsOf(cell) {
  try {
    if (cell.startsWith('["')) return JSON.parse(cell);
  } catch {
    // It is a tag that only starts like a list.
  }
  return cell.replace(/^'(?=[=+@-])/, "").split(" ");
}

function wordsOnStage() {
  return [...byId("example").querySelectorAll(".token")];
}

// A box for each word, with room for its tag and the suggested one.
function editor(shown) {
  const line = shown.querySelector(".sentence");
  const parts = [...line.querySelectorAll(".word, .context")].map((part) => {
    if (part.matches(".context")) return part;
    const box = make("span", { className: "token" });
    box.append(part, make("small", { className: "tag" }), make("small", { className: "suggested" }));
    return box;
  });
  line.replaceChildren(...parts);
  line.classList.add("editor");
  return shown;
}

function drawDraft() {
  const { given, suggested, disputed, whole } = rows[current];
  const [blind, edited] = [view.queue === SPOT, !same(draft, given)];
  wordsOnStage().forEach((box, place) => {
    const [, tag, hint] = box.children;
    const colour = data.colours[draft[place]];
    tag.textContent = names[draft[place]];
    tag.classList.toggle("plain", !colour);
    tag.style.setProperty("--colour", colour ?? "transparent");
    hint.textContent = blind || [given[place], draft[place]].includes(suggested[place]) ? "" : names[suggested[place]];
    box.classList.toggle("disputed", !blind && disputed.some(([start, end]) => start <= place && place < end));
    box.classList.toggle("edited", draft[place] !== given[place]);
    box.classList.toggle("selected", Math.min(anchor, head) <= place && place <= Math.max(anchor, head));
  });
  for (const id of ["accept", "adopt"]) byId(id).hidden = blind || !whole;
  for (const id of ["confirm", "editing"]) byId(id).hidden = !whole;
  byId("redraw").hidden = whole;
  search.hidden = !whole || choices.length <= KEYS.length;
  // One key must not throw away edits that are not yet confirmed.
  const isOpen = edited && !same(draft, base);
  byId("keep").disabled = isOpen;
  byId("adopt").disabled = same(given, suggested) || (isOpen && !same(draft, suggested));
  byId("accept").disabled = byId("adopt").disabled;
  byId("confirm").disabled = !edited;
  byId("reset").disabled = !edited;
  byId("deselect").disabled = anchor === undefined;
}

function select(place, extend) {
  head = place;
  if (!extend || anchor === undefined) anchor = place;
  drawDraft();
}

// Each edit is a step of the log, so that it is stored, and undone by itself.
function setDraft(label, byHand) {
  const step = { place: current, queue: view.queue, label, draft: true, unconfirmed: byHand && !same(label, base) };
  if (!same(label, draft)) changeLog(() => log.push(step));
  anchor = head = undefined;
  search.value = "";
  const { scrollTop } = byId("example");
  redraw();
  byId("example").scrollTop = scrollTop;
}

function onArrow(event) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.altKey || event.ctrlKey || event.metaKey || event.target === search || waiting || !rows[current]?.whole) return;
  event.preventDefault();
  const forward = getComputedStyle(byId("example").querySelector(".sentence")).direction === "rtl" ? -step : step;
  select(head === undefined ? 0 : Math.max(0, Math.min(head + forward, draft.length - 1)), event.shiftKey);
  wordsOnStage()[head].scrollIntoView({ block: "nearest" });
}

const task = {
  commands: { e: "adopt", r: "redraw", enter: "confirm", escape: "deselect" },

  start() {
    byId("accept").onclick = () => decide(rows[current].suggested);
    byId("keep").onclick = () => decide(rows[current].whole ? rows[current].given : "keep");
    byId("redraw").onclick = () => decide("redraw");
    byId("confirm").onclick = () => decide(draft);
    byId("adopt").onclick = () => setDraft(rows[current].suggested, false);
    byId("reset").onclick = () => setDraft(rows[current].given, false);
    byId("deselect").onclick = () => select(undefined);
    byId("example").onclick = (event) => {
      const place = wordsOnStage().indexOf(event.target.closest(".token"));
      if (place < 0 || !rows[current].whole) return;
      const extend = event.shiftKey || byId("range").checked;
      if (anchor !== undefined) byId("range").checked = false;
      document.activeElement?.blur();
      select(place, extend);
    };
    addEventListener("keydown", onArrow);
  },

  drawStage(blind, caption, made) {
    base = Array.isArray(made?.label) ? made.label : rows[current].given;
    draft = drafts(view.queue).get(current)?.label ?? base;
    if (!same(selectedIn, [current, view.queue])) anchor = head = undefined;
    selectedIn = [current, view.queue];
    byId("example").replaceChildren(editor(cards[current].querySelector(".shown").cloneNode(true)));
    byId("caption").replaceChildren(blind ? "Are all of these tags right?" : "", caption);
    drawDraft();
    // In a long sentence, bring the first edit or dispute into view.
    const first = byId("example").querySelector(".edited") ?? byId("example").querySelector(".disputed");
    if (first) byId("example").scrollTop = first.offsetTop - byId("example").clientHeight / 2;
  },

  choose(choice) {
    if (anchor === undefined) return;
    const [start, end] = [Math.min(anchor, head), Math.max(anchor, head) + 1];
    setDraft(data.tagset ? marked(draft, start, end, choice) : [...draft].fill(choice, start, end), true);
  },

  differs: ({ place, label }) => label !== "keep" && !same(label, rows[place].given),

  describe(made) {
    if (!this.differs(made)) return "kept";
    if (made.label === "redraw") return "needs fixing";
    return made.queue !== SPOT && same(made.label, rows[made.place].suggested) ? "accepted" : "edited";
  },

  inWords(cell) {
    if (!rows[current].whole) return "the tags are right";
    const tags = tagsOf(cell);
    const words = wordsOnStage().map((box, place) => `${box.firstChild.textContent} → ${tags[place]}`);
    return words.filter((_, place) => tags[place] !== names[rows[current].given[place]]).join(", ") || "the tags as they are given";
  },

  given: (place) => (rows[place].whole ? cellOf(rows[place].given) : (rows[place].cell ?? "")),

  outcome(made, firstGiven) {
    if (!rows[made.place].whole) return outcomeInData(made, firstGiven);
    const cell = cellOf(made.label);
    return [cell === firstGiven ? "keep" : !made.draft && this.describe(made) === "accepted" ? "accept" : "change", cell];
  },
};
