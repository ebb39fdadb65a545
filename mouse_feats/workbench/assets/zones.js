// What `view(zones=...)` adds to the player: zones over the picture, and tools to draw them. Points
// are in the dataset's pixels, and the reel's `bounds` say which of those the picture covers.
import {clamp, html, svg} from "../../review/assets/dom.js";

const HINTS = {
  polygon: "Click each corner, and then the first one again.",
  circle: "Drag from the circle's centre to its edge.",
  arena: "Drag from one corner of the floor to the opposite one.",
  length: "Drag along something whose length you know.",
};
const SIZES = {circle: "Radius (px)", arena: "Centre (% of sides)", length: "Length (cm)"};
const NEAR = 12;  // pixels of the screen, within which a finger is on a handle
const apart = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const tenths = value => Math.round(10 * value) / 10;

export function zoning({ask, screen, say, scene}) {
  // `chosen` is a copy of a zone, to be edited. Its `key` names it in the file, once it is there.
  let stored = [], chosen = null, tool = null, drag = null, saving = Promise.resolve();
  const zoom = () => [0, 1].map(k =>
    sheet.getBoundingClientRect()[k ? "height" : "width"] / scene().reel.bounds[2 + k]);
  const onSheet = point => zoom().map((by, k) => (point[k] - scene().reel.bounds[k]) * by);
  function pointOf(event) {
    const {left, top} = sheet.getBoundingClientRect(), {bounds} = scene().reel;
    const at = [event.clientX - left, event.clientY - top];
    return zoom().map((by, k) => tenths(bounds[k] + clamp(at[k] / by, 0, bounds[2 + k])));
  }
  const near = (a, b) => apart(onSheet(a), onSheet(b)) < NEAR;
  const handles = ({shape, points, size}) =>
    shape === "circle" ? [[points[0][0] + size, points[0][1]]] : points;
  const title = ({shape, name, size}) => shape === "length" ? `${size ?? "?"} cm` : name || shape;

  function figure(zone) {
    const points = zone.points.map(onSheet), [[cx, cy]] = points, own = zone === chosen;
    const [x, y] = [0, 1].map(k => points.reduce((sum, point) => sum + point[k], 0) / points.length);
    const outline = zone.shape === "circle" ? svg("circle", {cx, cy, r: zone.size * zoom()[0]})
      : svg(own && tool ? "polyline" : "polygon", {points: [...points, ...drag?.corner ? [points[0]] : []]});
    const inner = zone.inner && !(own && drag) ? [svg("polygon", {points: zone.inner.map(onSheet)})] : [];
    const dots = (own ? handles(zone) : []).map(onSheet).map(([cx, cy]) =>
      svg("circle", {cx, cy, r: 5, class: "mf-handle"}));
    const marks = {class: own ? "mf-chosen" : "", "data-key": zone.key ?? "", "data-shape": zone.shape};
    return svg("g", marks, outline, ...inner, svg("text", {x, y: y - 6}, title(zone)), ...dots);
  }
  function paint() {
    if (!scene()) return;
    const others = stored.filter(zone => zone.key !== chosen?.key);
    sheet.replaceChildren(...[...others, ...chosen ? [chosen] : []].map(figure));
    sheet.dataset.doing = tool ? "drawing" : chosen ? "adjusting" : "";
  }
  function refresh() {
    for (const button of tools) button.ariaPressed = button.dataset.shape === tool;
    list.replaceChildren(html("option", {value: ""}, stored.length ? "Choose a zone" : "No zones yet"),
      ...stored.map(zone => html("option", {value: zone.key}, title(zone))));
    list.value = chosen?.key ?? "";
    remove.disabled = !chosen;
    paint();
  }
  function choose(zone, shape = null) {
    [chosen, tool, drag] = [zone ? globalThis.structuredClone(zone) : null, shape, null];
    nameLabel.hidden = !chosen || chosen.shape === "length";
    sizeLabel.hidden = !SIZES[chosen?.shape];
    sizeLabel.firstChild.data = `${SIZES[chosen?.shape]} `;
    [name.value, size.value] = [chosen?.name ?? "", chosen?.size ?? ""];
    if (chosen) scope.value = chosen.everywhere ? "all" : "own";
    refresh();
  }
  const storedAs = key => stored.find(zone => zone.key === key);

  // Changes go one after another, since each names the zone as the one before left it.
  function save(deleted = false) {
    const [own, reel] = [chosen, scene().reel.key];
    if (!deleted && own.shape === "length" && own.size === null)
      return say("Type its length in centimetres, and press Enter.");
    saving = saving.then(async () => {
      const {name, shape, points, size, everywhere, key = null} = own;
      if (deleted && !key) return;
      const answer = await ask({do: "zone", reel, key, new: deleted ? null : {name, shape, points, size, everywhere}});
      if (!answer.failed) Object.assign(own, {key: answer.key, inner: storedAs(answer.key)?.inner});
      if (own === chosen && answer.failed && key) choose(storedAs(key));
      else refresh();
    });
  }
  function finish() {
    const {shape} = chosen, taken = text => stored.some(zone => zone.shape !== "length" && zone.name === text);
    let count = 1;
    while (taken(`${shape}${count}`)) count++;
    const plain = shape === "length" || (shape === "arena" && !taken(""));
    choose({...chosen, name: plain ? "" : `${shape}${count}`});
    save();
    const field = shape === "length" ? size : name;
    field.focus({preventScroll: true});
    field.select();
  }

  function press(event) {
    if (event.button || !event.isPrimary) return;
    event.preventDefault();
    sheet.closest(".mf-player").focus({preventScroll: true});  // which saves what was being typed
    const at = pointOf(event), key = event.target.closest("g")?.dataset.key;
    sheet.setPointerCapture(event.pointerId);
    if (tool) {
      const begun = chosen?.points ?? [];
      if (begun.length > 2 && near(at, begun[0])) drag = {closes: true};
      else {
        const again = begun.length && apart(onSheet(at), onSheet(begun.at(-1))) < 3;
        const points = again ? begun : [...begun, at], size = {circle: 0, arena: 50}[tool] ?? null;
        chosen = {name: "", shape: tool, points, size, everywhere: scope.value === "all"};
        drag = {from: at, corner: tool === "arena", handle: tool === "length" ? 1 : points.length - 1};
      }
      return paint();
    }
    const handle = chosen ? handles(chosen).findIndex(point => near(point, at)) : -1;
    // The first press only chooses, so that a stray one moves nothing.
    if (handle < 0 && (!chosen || key !== (chosen.key ?? ""))) choose(storedAs(key));
    else drag = {from: at, handle, points: chosen.points};
  }
  function move(event) {
    if (!drag?.from || !event.isPrimary) return;
    const at = pointOf(event), {from, handle} = drag;
    if (!(drag.moved ||= apart(onSheet(at), onSheet(from)) > 3)) return;
    if (drag.corner) chosen.points = [from, [at[0], from[1]], at, [from[0], at[1]]];
    else if (handle < 0) chosen.points = drag.points.map(point => point.map((v, k) => tenths(v + at[k] - from[k])));
    else if (chosen.shape === "circle") size.value = chosen.size = tenths(apart(at, chosen.points[0]));
    else chosen.points[handle] = at;
    paint();
  }
  function release() {
    const {closes, moved} = drag ?? {};
    if (!drag) return;
    drag = null;
    if (tool === "polygon") closes && finish();
    else if (tool) moved ? finish() : choose(null, tool);
    else if (moved) save();
  }
  function edit(changes) {
    if (!chosen) return;
    Object.assign(chosen, changes);
    if (!tool) save();
  }
  function drop() {
    if (chosen && !tool) save(true);
    choose(null);
  }

  const sheet = svg("svg", {class: "mf-zones", role: "img", "aria-label": "The zones",
    onpointerdown: press, onpointermove: move, onpointerup: release,
    onpointercancel: () => choose(storedAs(chosen?.key), tool)});
  const tools = Object.entries(HINTS).map(([shape, hint]) => html("button", {"data-shape": shape, onclick() {
    choose(null, tool === shape ? null : shape);
    say(tool ? hint : "");
  }}, shape[0].toUpperCase() + shape.slice(1)));
  const list = html("select", {"aria-label": "Zone", onchange: () => choose(storedAs(list.value))});
  const scope = html("select", {"aria-label": "Applies to", onchange: () => edit({everywhere: scope.value === "all"})},
    html("option", {value: "all"}, "for all videos"), html("option", {value: "own"}, "for this video"));
  const name = html("input", {size: 10, onchange: () => edit({name: name.value})});
  const size = html("input", {size: 5, inputmode: "decimal", onchange() {
    const value = Number(size.value.replace(/,(?!\d{3})/, ".").replace(/cm|px|%/i, ""));
    if (value > 0) edit({size: value});
    else say(`'${size.value}' is not a number above 0.`, true);
  }});
  const nameLabel = html("label", {}, "Name ", name), sizeLabel = html("label", {}, "", size);
  const remove = html("button", {onclick: drop}, "Delete");
  const watcher = new globalThis.ResizeObserver(paint);
  const commands = [
    {keys: ["enter"], text: "Close the polygon", run: () => tool === "polygon" && chosen?.points.length > 2 && finish()},
    {keys: ["escape"], text: "Stop drawing", run: () => choose(null)},
    {keys: ["delete"], text: "Delete the chosen zone", run: drop},
  ];
  return {
    middle: [html("div", {class: "mf-bar"}, ...tools, list, nameLabel, sizeLabel, scope, remove)],
    listed: commands, commands: () => commands, close: () => watcher.disconnect(),
    onnews({zones}) { if (zones) { stored = zones; refresh(); } },
    onscene({zones}, moved) {
      if (!sheet.parentNode) {
        const frame = html("div", {class: "mf-framed"});
        screen.canvas.replaceWith(frame);
        frame.append(screen.canvas, sheet);
        watcher.observe(frame);
      }
      stored = zones;
      moved ? choose(null) : refresh();
    },
  };
}
