// For review.js: a mask cannot be edited here, so a label is "keep" or "redraw".
const task = {
  commands: { r: "redraw" },

  start() {
    for (const id of ["keep", "redraw"]) byId(id).onclick = () => decide(id);
    byId("example").onclick = (event) => {
      const panel = [...byId("example").querySelectorAll(".panel")].indexOf(event.target.closest(".panel"));
      if (panel < 0) return;
      zoom();
      byId("zoomed").querySelectorAll(".panel")[panel].scrollIntoView({ block: "nearest" });
    };
  },

  drawStage(blind, caption) {
    const shown = cards[current].querySelector(".shown").cloneNode(true);
    if (blind) for (const hint of shown.querySelectorAll(".hint")) hint.remove();
    byId("example").replaceChildren(shown);
    byId("caption").replaceChildren(blind ? "Is this mask right?" : "", caption);
  },

  differs: ({ label }) => label === "redraw",
  describe: ({ label }) => (label === "keep" ? "kept" : "to be redrawn"),
  inWords: () => "the mask is right",
  given: (place) => rows[place].cell ?? "",
  outcome: outcomeInData,
};
