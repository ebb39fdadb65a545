// What the person has made of a stretch so far: a list of marks {row, start, stop, proposed}, in
// frames. It begins as the stored labels and the model's proposals. Every change can be undone.
const merged = spans => [...spans].sort(([a], [b]) => a - b).reduce((all, [a, b]) => {
  if (all.length && a <= all.at(-1)[1]) all.at(-1)[1] = Math.max(all.at(-1)[1], b);
  else all.push([a, b]);
  return all;
}, []);
export const cutTo = (spans, [from, to]) =>
  spans.map(([a, b]) => [Math.max(a, from), Math.min(b, to)]).filter(([a, b]) => a < b);
function minus(spans, holes) {  // both are merged
  let first = 0;
  return spans.flatMap(([a, b]) => {
    const edges = [a];
    while (holes[first]?.[1] <= a) first++;
    for (let k = first; holes[k]?.[0] < b; k++) edges.push(...holes[k]);
    return edges.flatMap((edge, k) => k % 2 ? [] : cutTo([[edge, edges[k + 1] ?? b]], [a, b]));
  });
}
const spansOf = (marks, row, proposed) => marks
  .filter(mark => mark.row === row && mark.proposed === proposed).map(mark => [mark.start, mark.stop, mark]);
const marksOf = (spans, row, proposed) => spans.map(([start, stop]) => ({row, start, stop, proposed}));

export function draft(bounds, rows = [], marks = [], earlier = []) {
  const layer = (row, kind) => cutTo(row?.layers[kind] ?? [], bounds);
  const differs = row => String(merged(spansOf(marks, row.key, false))) !== String(layer(row, "label"));
  function change(next) {
    earlier.push(marks);
    marks = next;
  }
  return {
    bounds, differs, edited: () => rows.some(differs),
    copy: () => draft(bounds, rows, marks, [...earlier]),
    // The kernel has sent `given` rows. What the person has added or removed is done to those.
    rebase(given) {
      const carried = old => given.flatMap(row => {
        const [own, proposals] = ["label", "proposal"].map((kind, k) => {
          const was = layer(rows.find(one => one.key === row.key), kind);
          const made = merged(spansOf(old, row.key, k > 0));
          return merged([...minus(layer(row, kind), minus(was, made)), ...k ? [] : minus(made, was)]);
        });
        return [...marksOf(own, row.key, false), ...marksOf(minus(proposals, own), row.key, true)];
      });
      [marks, earlier, rows] = [carried(marks), earlier.map(carried), given];
    },
    // A person's mark takes the place of `old` and of the proposals that it meets, and joins marks.
    put(row, start, stop, old) {
      const [span] = cutTo([[start, stop]], bounds);
      if (!span) return false;
      const met = marks.filter(mark => mark !== old && mark.row === row &&
        mark.start < span[1] + !mark.proposed && mark.stop > span[0] - !mark.proposed);
      change([...marks.filter(mark => mark !== old && !met.includes(mark)),
        ...marksOf(merged([span, ...spansOf(met, row, false)]), row, false)]);
      return true;
    },
    remove: old => change(marks.filter(mark => mark !== old)),
    // The frame of the split is left out, or the two halves would be one bout again.
    split: (old, frame) => change([...marks.filter(mark => mark !== old),
      ...marksOf(minus([[old.start, old.stop]], [[frame, frame + 1]]), old.row, false)]),
    clear: (keys, stretch) => change(marks.flatMap(mark => !keys.includes(mark.row) ? mark
      : marksOf(minus([[mark.start, mark.stop]], [stretch]), mark.row, mark.proposed))),
    undo() { return earlier.length > 0 && Boolean(marks = earlier.pop()); },
    forget() { earlier = []; },
    layers(row) {
      const stored = new Set(layer(row, "label").map(String));
      const own = spansOf(marks, row.key, false), isSaved = ([a, b]) => stored.has(`${a},${b}`);
      const proposal = spansOf(marks, row.key, true);
      return {saved: own.filter(isSaved), edit: own.filter(span => !isSaved(span)), proposal};
    },
    // The person's marks in the rows `keys` inside `stretch`, or else the proposals.
    bouts: (keys, stretch, proposed) => keys.flatMap(row =>
      cutTo(spansOf(marks, row, proposed), stretch).map(span => [row, ...span])),
  };
}
