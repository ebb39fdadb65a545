// The timeline of the report and of the notebook's player. It is given {length, rows, bands}, in
// seconds. A row is {who, name, color, layers, dim}; a layer, like a band, is a list of
// [start, stop] under one of the KINDS. Each layer is one path, so 5,000 bouts draw as fast as 50.
import {clamp, html, keyList, obey, svg} from "./dom.js";

const WIDTH = 1000, HEIGHT = 22;
// From back to front: what the legend calls each kind, and its height.
const KINDS = {
  outside: ["outside trial", 22], unscored: ["not scored", 22], absent: ["animal absent", 22],
  gap: ["not tracked", 10], label: ["label", 18], curve: ["probability", 12], bout: ["bout", 7],
  saved: ["", 10], proposal: ["proposal", 12], edit: ["unconfirmed", 12], clip: ["has a clip", 20],
  stretch: ["", 22],
};
const EDITABLE = ["edit", "saved", "proposal"], BOUTS = [...EDITABLE, "bout", "label", "gap"];

export function clock(seconds, digits = 2) {
  const whole = +seconds.toFixed(digits), minutes = Math.floor(whole / 60);
  const rest = (whole - 60 * minutes).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  if (minutes < 60) return `${minutes}:${rest}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${rest}`;
}
function ticks(from, to, most) {
  const steps = [.05, .1, .2, .5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 21600];
  const step = steps.find(size => (to - from) / size <= most) ?? to - from, found = [];
  for (let k = Math.ceil(from / step); k * step <= to; k++)
    found.push([k * step, clock(k * step, step < .1 ? 2 : step < 1 ? 1 : 0)]);
  return found;
}

// The owner may listen: `onseek(time)`, `onview([from, to])`, `onopen(row, span)` when a bout is
// clicked or entered, and `onedit(row, span, [start, stop])` when one is dragged or, with no
// `span`, drawn. An owner that handles keys itself takes `commands`, and sets `bare`.
export function timeline({onseek, onview, onopen, onedit, bare} = {}) {
  let data = {length: 1, rows: []}, view = [0, 1], now = 0, chosen = 0, drag = null;
  let lanes = [], curves = null;
  const share = time => (clamp(time, ...view) - view[0]) / (view[1] - view[0]);
  const x = time => +(WIDTH * share(time)).toFixed(1);
  const timeAt = event => {
    const box = lanes[0].getBoundingClientRect();
    return view[0] + (view[1] - view[0]) * clamp((event.clientX - box.left) / box.width, 0, 1);
  };
  const reach = event =>
    (event.pointerType === "touch" ? 12 : 5) * (view[1] - view[0]) / lanes[0].clientWidth;

  function bars(kind, spans) {
    const height = KINDS[kind][1], top = (HEIGHT - height) / 2;
    const shown = spans.filter(([a, b]) => b > view[0] && a < view[1]);
    const d = shown.map(([a, b]) => `M${x(a)} ${top}H${Math.max(x(b), x(a) + 1)}v${height}H${x(a)}z`);
    return svg("path", {"data-kind": kind, "data-count": shown.length, d: d.join("")});
  }
  function curve(k) {  // hundredths, evenly spread from `from` to `to`; null is unknown
    const {from, to, values: {[data.rows[k].key]: values = []}} = curves;
    const d = values.map((value, i) => {
      const [a, b] = [i, i + 1].map(edge => from + (to - from) * edge / values.length);
      if (value === null || b < view[0] || a > view[1]) return "";
      const fresh = (values[i - 1] ?? null) === null || a <= view[0];
      return `${fresh ? "M" : "L"}${x(a)} ${(HEIGHT - 1 - value / 5).toFixed(1)}H${x(b)}`;
    });
    return svg("path", {"data-kind": "curve", d: d.join("")});
  }
  function draw() {
    const marks = ticks(...view, Math.max((lanes[0]?.clientWidth || 600) / 80, 2));
    const grid = marks.map(([time]) => `M${x(time)} 0v${HEIGHT}`).join("");
    lanes.forEach((lane, k) => {
      const layers = {...data.bands, ...data.rows[k].layers};
      const paths = Object.keys(KINDS).flatMap(kind => kind === "curve"
        ? curves ? curve(k) : [] : layers[kind]?.length ? bars(kind, layers[kind]) : []);
      lane.replaceChildren(svg("path", {class: "mf-grid", d: grid}), ...paths);
    });
    axis.replaceChildren(...marks.filter(([time]) => share(time) < .97).map(([time, text]) =>
      html("span", {style: `left: ${100 * share(time)}%`}, text)));
    const spare = data.length - (view[1] - view[0]);
    pan.disabled = spare < 1e-6;
    pan.value = pan.disabled ? 0 : 1000 * view[0] / spare;
    place();
  }

  // What is picked is simply the bout of the chosen row that lies under the cursor.
  function boutAt(k, time, slack = 0, kinds = BOUTS) {
    for (const margin of [0, slack])
      for (const kind of kinds) {
        const span = data.rows[k]?.layers[kind]?.find(([a, b]) =>
          a - margin <= time && time < b + margin);
        if (span) return {kind, span};
      }
  }
  const called = kind => data.names?.[kind] ?? KINDS[kind][0];
  function tell(k, found) {
    const row = data.rows[k], name = row ? `${row.who}: ${row.name}` : "";
    const [a, b] = found?.span ?? [];
    const text = !found ? name : `${name} (${called(found.kind) || "label"}), ` +
      `${clock(a)} to ${clock(b)}, ${(b - a).toFixed(2)} s`;
    if (told.textContent !== text) told.textContent = text;
  }
  function place() {
    rows.style.setProperty("--now", share(now).toFixed(3));  // rounded, as each change restyles every row
    rows.classList.toggle("mf-away", now < view[0] || now > view[1]);
    lanes.forEach((lane, k) => lane.parentNode.classList.toggle("mf-chosen", k === chosen));
    tell(chosen, boutAt(chosen, now));
  }
  function zoom([from, to]) {
    const width = clamp(to - from, Math.min(.25, data.length), data.length);
    const start = clamp((from + to - width) / 2, 0, data.length - width);
    view = [start, start + width];
    draw();
    onview?.(view);
  }
  const scale = (factor, about = now >= view[0] && now <= view[1] ? now : (view[0] + view[1]) / 2) =>
    zoom(view.map(edge => about + (edge - about) * factor));
  function follow(time) {
    const width = view[1] - view[0];
    now = time;
    if (!drag && (now < view[0] || now > view[1])) zoom([now - width / 8, now + width * 7 / 8]);
    else place();
  }
  function reveal(k) {
    chosen = clamp(k, 0, lanes.length - 1);
    const line = lanes[chosen]?.parentNode;
    if (line) rows.scrollTop =
      clamp(rows.scrollTop, line.offsetTop + line.offsetHeight - rows.clientHeight, line.offsetTop);
  }
  function seek(time, k = chosen) {
    reveal(k);
    follow(clamp(time, 0, data.length));
    onseek?.(now);
  }
  function jump(sign) {  // to the nearest start of a bout; those that start together go row by row
    const after = ([a, i], [b, j]) => sign * (a - b || i - j);
    const starts = data.rows.flatMap((row, k) => BOUTS.filter(kind => kind !== "gap")
      .flatMap(kind => (row.layers[kind] ?? []).map(([start]) => [start, k])));
    const [next] = starts.filter(start => after(start, [now, chosen]) > 0).sort(after);
    if (next) seek(...next);
  }
  const open = found => found && onopen?.(data.rows[chosen], found.span);

  // A drag moves a bout or one of its edges, or draws a new one; where nothing is edited, it zooms.
  function dragged(event) {
    const time = timeAt(event), {from, span, edge} = drag;
    if (!span) return [Math.min(from, time), Math.max(from, time)];
    return span.slice(0, 2).map((at, k) => edge === 1 - k ? at : at + time - from)
      .sort((a, b) => a - b);
  }
  function grip(k, event) {
    const from = timeAt(event), near = reach(event), edits = onedit && data.rows[k].editable;
    const span = edits ? boutAt(k, from, near, EDITABLE)?.span : undefined;
    const margin = span && Math.min(near, (span[1] - span[0]) / 3);
    const edge = span && [from < span[0] + margin, from > span[1] - margin].indexOf(true);
    return {from, near, edits, span, edge};
  }
  const pointing = k => ({
    onpointerdown(event) {
      if (event.button) return;
      drag = grip(k, event);
      lanes[k].setPointerCapture(event.pointerId);
    },
    onpointermove(event) {
      if (!drag) {
        const {span, edge} = grip(k, event);
        lanes[k].style.cursor = !span ? "" : edge < 0 ? "grab" : "ew-resize";
        return tell(k, boutAt(k, timeAt(event), reach(event)));
      }
      drag.moved ||= Math.abs(timeAt(event) - drag.from) > drag.near;
      drag.ghost?.remove();
      if (drag.moved)
        lanes[k].append(drag.ghost = bars(drag.edits ? "edit" : "stretch", [dragged(event)]));
    },
    onpointerup(event) {
      if (!drag) return;
      const {from, near, edits, span, moved} = drag, range = dragged(event);
      drag = null;
      if (moved && !edits) return zoom(range);
      if (moved) {
        chosen = k;
        return onedit(data.rows[k], span, range);
      }
      const found = boutAt(k, from, near);
      seek(!found || (from >= found.span[0] && from < found.span[1]) ? from : found.span[0], k);
      open(found);
    },
    onpointercancel() { drag = null; draw(); },
    onpointerleave(event) { if (event.pointerType === "mouse") place(); },
  });

  const step = sign => seek(now + sign * (view[1] - view[0]) / 50);
  const commands = [
    {keys: ["arrowup"], text: "row above", repeats: true, run: () => seek(now, chosen - 1)},
    {keys: ["arrowdown"], text: "row below", repeats: true, run: () => seek(now, chosen + 1)},
    {keys: [","], text: "Previous bout", repeats: true, run: () => jump(-1), button: "‹ Bout"},
    {keys: ["."], text: "Next bout", repeats: true, run: () => jump(1), button: "Bout ›"},
    {keys: ["+", "="], text: "Zoom in", repeats: true, run: () => scale(.5), button: "+"},
    {keys: ["-"], text: "Zoom out", repeats: true, run: () => scale(2), button: "−"},
    {keys: ["z"], text: "Whole video", run: () => zoom([0, data.length]), button: "All"},
  ];
  const alone = [
    {keys: ["arrowleft"], text: "earlier", repeats: true, run: () => step(-1)},
    {keys: ["arrowright"], text: "later", repeats: true, run: () => step(1)},
    ...commands,
    {keys: ["enter"], text: "play the bout's clip", run: () => open(boutAt(chosen, now))},
  ];
  const rows = html("div", {
    class: "mf-rows", tabindex: 0, role: "application", "aria-label": "Timeline",
    onkeydown: event => { if (!bare) obey(alone, event); },
  });
  rows.addEventListener("wheel", event => {
    const sideways = event.shiftKey ? event.deltaX || event.deltaY
      : Math.abs(event.deltaX) > Math.abs(event.deltaY) ? event.deltaX : 0;
    if (!lanes.length || !(event.ctrlKey || sideways)) return;
    event.preventDefault();
    if (event.ctrlKey) scale(Math.exp(clamp(event.deltaY, -50, 50) / 100), timeAt(event));
    else zoom(view.map(edge => edge + (view[1] - view[0]) * sideways / 500));
  }, {passive: false});
  const axis = html("div", {class: "mf-axis", "aria-hidden": "true"});
  const legend = html("div", {class: "mf-legend"}), told = html("output", {class: "mf-told"});
  const pan = html("input", {type: "range", max: 1000, "aria-label": "Scroll in time", oninput() {
    const width = view[1] - view[0], start = (data.length - width) * pan.value / 1000;
    zoom([start, start + width]);
  }});
  const buttons = commands.filter(one => one.button).map(({text, run, button}) =>
    html("button", {title: text, "aria-label": text, onclick: run}, button));
  const root = html("div", {class: "mf-timeline"}, legend, rows, axis,
    html("div", {class: "mf-tools"}, ...buttons, pan), told, ...bare ? [] : [keyList(alone)]);
  new globalThis.ResizeObserver(draw).observe(root);

  function drawLegend() {
    const has = kind => kind === "curve" ? curves && Object.keys(curves.values).length
      : [data.bands, ...data.rows.map(row => row.layers)].some(own => own?.[kind]?.length);
    const kinds = Object.entries(KINDS).filter(([kind, [name]]) => name && has(kind));
    legend.replaceChildren(...kinds.map(([kind, [, height]]) => {
      const d = kind === "curve" ? "M0 18L9 4L20 14" : `M1 ${(HEIGHT - height) / 2}h20v${height}H1z`;
      const sample = svg("svg", {viewBox: "0 0 22 22"}, svg("path", {"data-key": kind, d}));
      return html("span", {}, sample, called(kind));
    }));
  }
  function show(given, range = view) {
    const key = data.rows[chosen]?.key;
    data = given;
    chosen = Math.max(data.rows.findIndex(row => row.key === key), 0);
    lanes = data.rows.map((_, k) =>
      svg("svg", {viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", ...pointing(k)}));
    rows.replaceChildren(...data.rows.map(({who, name, color, dim}, k) => {
      const first = !k || who !== data.rows[k - 1].who;
      const classes = ["mf-row", first && "mf-first", dim && "mf-dim"].filter(Boolean).join(" ");
      return html("div", {class: classes, style: `--color: ${color}`},
        html("b", {title: who}, first ? who : ""), html("span", {title: name}, name), lanes[k]);
    }));
    drawLegend();
    zoom(range);
  }
  return {
    root, commands, show, follow, zoom, view: () => view,
    picked: () => ({row: data.rows[chosen], ...boutAt(chosen, now, 0, EDITABLE)}),
    choose(key) { reveal(data.rows.findIndex(row => row.key === key)); place(); },
    plot(given) { curves = given; drawLegend(); if (!drag) draw(); },
  };
}
