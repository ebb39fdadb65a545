// What the person has made of a stretch so far: a list of marks {row, start, stop, proposed}, in
// frames. It begins as the stored labels and the model's proposals. Every change can be undone.
const merged = spans => [...spans].sort(([a], [b]) => a - b).reduce((all, [a, b]) => {
  if (all.length && a <= all.at(-1)[1]) all.at(-1)[1] = Math.max(all.at(-1)[1], b);
  else all.push([a, b]);
  return all;
}, []);
const cutTo = (spans, [from, to]) =>
  spans.map(([a, b]) => [Math.max(a, from), Math.min(b, to)]).filter(([a, b]) => a < b);

export function draft(rows, bounds) {
  const fromLayer = (row, kind) => cutTo(row.layers[kind] ?? [], bounds)
    .map(([start, stop]) => ({row: row.key, start, stop, proposed: kind === "proposal"}));
  let marks = rows.flatMap(row => [...fromLayer(row, "label"), ...fromLayer(row, "proposal")]);
  const earlier = [];
  const spans = (key, proposed) => marks.filter(mark => mark.row === key && mark.proposed === proposed)
    .map(mark => [mark.start, mark.stop, mark]);
  function change(next) {
    earlier.push(marks);
    marks = next;
  }
  return {
    // A person's mark takes the place of `old` and of the proposals that it meets, and joins marks.
    put(row, start, stop, old) {
      const [span] = cutTo([[start, stop]], bounds);
      if (!span) return;
      const met = marks.filter(mark =>
        mark !== old && mark.row === row && mark.start < span[1] && mark.stop > span[0]);
      const [[a, b]] = merged([span, ...met.filter(mark => !mark.proposed).map(mark => [mark.start, mark.stop])]);
      change([...marks.filter(mark => mark !== old && !met.includes(mark)),
        {row, start: a, stop: b, proposed: false}]);
    },
    remove: old => change(marks.filter(mark => mark !== old)),
    // The frame of the split is left out, or the two halves would be one bout again.
    split(old, frame) {
      const halves = [{...old, stop: frame}, {...old, start: frame + 1}];
      change([...marks.filter(mark => mark !== old),
        ...halves.filter(half => half.start < half.stop).map(half => ({...half, proposed: false}))]);
    },
    undo() { return earlier.length > 0 && Boolean(marks = earlier.pop()); },
    layers(row) {
      const stored = new Set(cutTo(row.layers.label ?? [], bounds).map(String));
      const own = spans(row.key, false), isSaved = ([a, b]) => stored.has(`${a},${b}`);
      return {saved: own.filter(isSaved), edit: own.filter(span => !isSaved(span)), proposal: spans(row.key, true)};
    },
    differs: row => String(merged(spans(row.key, false))) !==
      String(merged(cutTo(row.layers.label ?? [], bounds))),
    // The bouts of `keys` inside `stretch`: the person's "marks", "all" with the proposals, or "none".
    bouts: (keys, stretch, which) => marks
      .filter(mark => keys.includes(mark.row) && which !== "none" && (which === "all" || !mark.proposed))
      .flatMap(mark => cutTo([[mark.start, mark.stop]], stretch).map(span => [mark.row, ...span])),
    // Once `bouts` are stored for `stretch`, they are its marks; edits outside it stay unconfirmed.
    settle(keys, [from, to], bouts) {
      const outside = marks.flatMap(mark => !keys.includes(mark.row) ? [mark]
        : [[0, from], [to, Infinity]].flatMap(side => cutTo([[mark.start, mark.stop]], side))
          .map(([start, stop]) => ({...mark, start, stop})));
      marks = [...outside, ...bouts.map(([row, start, stop]) => ({row, start, stop, proposed: false}))];
      marks = [...marks.filter(mark => mark.proposed || !keys.includes(mark.row)), ...keys.flatMap(row =>
        merged(spans(row, false)).map(([start, stop]) => ({row, start, stop, proposed: false})))];
      earlier.length = 0;
    },
  };
}
