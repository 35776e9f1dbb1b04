// For review.js: a label is one class, or whether an example has one tag.
// A task may use `rows` (the cards' `for_script`), `cards`, `current`, and `decide(label)`, which records a decision.
const task = {
  // More keys, each with the id of the button that it presses.
  commands: {},

  // Once, to connect the buttons.
  start() {
    // Ids such as cat/17.jpg would give the spot check away.
    this.idsTell = rows.filter((row) => row.id.toLowerCase().includes(names[row.given].toLowerCase())).length > 0.8 * rows.length;
    byId("accept").onclick = () => decide(rows[current].suggested);
    byId("keep").onclick = () => decide(rows[current].given);
    byId("example").onclick = (event) => event.target.matches("img") && zoom();
  },

  // Show the current example. In the spot check it is `blind`, and must not give the label away.
  drawStage(blind, caption) {
    const parts = [...cards[current].querySelectorAll("img, p")].map((part) => part.cloneNode(true));
    byId("example").replaceChildren(...parts);
    byId("caption").replaceChildren(blind ? "Which class is this?" : "", blind && this.idsTell && parts.length ? "" : caption);
    for (const id of ["accept", "keep"]) byId(id).hidden = blind;
    byId("accept").disabled = rows[current].suggested === rows[current].given;
  },

  // A class button was pressed.
  choose: (label) => decide(label),

  // Whether a decision changes the label.
  differs: ({ place, label }) => label !== rows[place].given,

  // A decision in words, for the list.
  describe(made) {
    if (!this.differs(made)) return "kept";
    return "tag" in rows[made.place] ? "accepted" : `changed to ${names[made.label]}`;
  },

  // The cell label of the current example, in words.
  inWords(cell) {
    const { tag } = rows[current];
    if (tag !== undefined) return `${cell === "1" ? "with" : "without"} ${tag}`;
    return names[data.cells.indexOf(cell)] ?? cell;
  },

  // The last answer of the spot check, without telling whether it was the given label.
  recall: ({ label }) => names[label] ?? "dropped",

  // The cell given_label.
  given: (place) => data.cells[rows[place].given],

  // The cells decision and label.
  outcome({ place, queue, label }, firstGiven) {
    const accepted = label === rows[place].suggested && label !== rows[place].given && queue !== SPOT;
    return [data.cells[label] === firstGiven ? "keep" : accepted ? "accept" : "change", data.cells[label]];
  },
};
