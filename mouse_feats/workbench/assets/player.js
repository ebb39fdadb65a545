// The player: a stage, its controls, and the timeline. The kernel sends a *scene*: a video's reel,
// and a row for each behaviour, in frames. An editor may add to it through `extension`.
import {html, keyList, obey} from "../../review/assets/dom.js";
import {clock, timeline} from "../../review/assets/timeline.js";
import {stage} from "./stage.js";

const SPEEDS = [.1, .25, .5, 1, 2, 4, 8];

// Requests carry an id, which their answer repeats. Other messages are the kernel's own news.
function connect(model, onnews, onslow) {
  const waiting = new Map(), prefix = Math.random();
  let count = 0, heard = performance.now();
  function listen(message, buffers = []) {
    heard = performance.now();
    if (message.id && !waiting.has(message.id)) return;  // another view of this widget asked
    onnews(message);
    waiting.get(message.id)?.({...message, buffers});
    waiting.delete(message.id);
  }
  model.on("msg:custom", listen);
  const watch = setInterval(() => onslow(waiting.size > 0 && performance.now() - heard > 3000), 500);
  const ask = request => new Promise(resolve => {
    if (!waiting.size) heard = performance.now();
    const id = `${prefix}-${count++}`;
    waiting.set(id, resolve);
    try { model.send({...request, id}); } catch { /* the kernel is gone, as `onslow` will say */ }
  });
  return [ask, () => { clearInterval(watch); model.off("msg:custom", listen); }];
}

export function player(model, element, extend = () => ({})) {
  let scene = null, pair = null, reported = 0, plotting = false, plotted = null, turnNow = 0;
  const [ask, disconnect] = connect(model, onnews, slow => { waiting.hidden = !slow || scene?.reel.glimpse; });
  const screen = stage(ask, onshow);
  const say = (text = "", failed = false) => {
    note.textContent = text;
    note.classList.toggle("mf-failed", failed);
  };
  const inSeconds = spans => spans.map(([a, b, ...rest]) =>
    [screen.seconds(a), screen.seconds(b), ...rest]);
  // A solo action belongs to every pair of its agent, and an undirected one to both orders.
  const ofPair = ({agent, target, undirected}) => !pair || (agent === pair[0] &&
    (target === agent || target === pair[1])) || (undirected && agent === pair[1] && target === pair[0]);

  function onnews(message) {
    turnNow = message.turn ?? message.scene?.turn ?? turnNow;
    if (message.scene) load(message.scene);
    if ("seek" in message && scene) { screen.seek(message.seek); screen.pause(); }
    if ("note" in message) say(message.note, message.failed);
    extension.onnews?.(message);
  }
  function onshow(frame) {
    const playing = screen.playing();
    position.firstChild.data = `${clock(screen.seconds(frame))} · frame ${frame}`;
    playButton.firstChild.data = playing ? "Pause" : "Play";
    if (frame === screen.frame()) line.follow(screen.seconds(frame));
    extension.onshow?.(frame);
    if (frame === screen.frame() && (!playing || performance.now() - reported > 250)) {
      reported = performance.now();
      ask({do: "at", reel: scene.reel.key, frame, turn: turnNow});
    }
  }
  async function plot() {  // one request at a time, for the view as it is by then
    const [view, own] = [line.view(), scene], [start, stop] = view.map(screen.frameAt);
    if (plotting || !own.curves || (plotted?.own === own && plotted.view === String(view))) return;
    const end = Math.min(stop + 1, scene.reel.frames);
    [plotting, plotted] = [true, {own, view: String(view)}];
    const {values = {}} = await ask({do: "curves", reel: scene.reel.key, start, stop: end});
    plotting = false;
    if (own === scene) line.plot({from: screen.seconds(start), to: screen.seconds(end), values});
    plot();
  }
  const shownRows = () => scene.rows.filter(row => !only.checked || ofPair(row));
  function redraw(view) {
    const rows = shownRows().map(row => {
      const changed = {...row, dim: !ofPair(row), ...extension.row?.(row)};
      const layers = Object.entries(changed.layers).map(([kind, spans]) => [kind, inSeconds(spans)]);
      return {...changed, layers: Object.fromEntries(layers)};
    });
    const gaps = scene.gaps.map(([who, spans]) =>
      ({key: `gaps of ${who}`, who: "Tracking", name: who, color: "#d1496b", layers: {gap: inSeconds(spans)}}));
    const bands = {outside: inSeconds(scene.outside), stretch: inSeconds(extension.stretch?.() ?? [])};
    const length = screen.seconds(scene.reel.frames), names = {bout: scene.boutsAre};
    screen.cast(pair ?? scene.pairs[0]?.slice(0, 2) ?? []);
    line.show({length, rows: [...rows, ...gaps], bands, names}, view);
  }
  function load(given) {
    const moved = given.key !== scene?.key;
    scene = given;
    screen.load(scene.reel, moved ? scene.frame : screen.frame());
    if (moved) line.plot(null);
    videos.replaceChildren(...scene.videos.map(([id, name]) => html("option", {value: id}, name)));
    videos.value = scene.video;
    remark.textContent = scene.reel.glimpse ? "Reading the rest…" : scene.remark;
    pairs.replaceChildren(...scene.pairs.map(([, , name]) => html("option", {}, name)));
    const kept = scene.pairs.findIndex(one => String(one.slice(0, 2)) === String(moved && scene.pair || pair));
    pairs.selectedIndex = Math.max(kept, 0);
    pair = scene.pairs[pairs.selectedIndex]?.slice(0, 2) ?? null;
    pairs.hidden = onlyLabel.hidden = scene.pairs.length < 2;
    const view = extension.onscene?.(scene, moved);
    redraw(view ?? (moved ? [0, screen.seconds(scene.reel.frames)] : undefined));
  }

  function toggle() {
    if (screen.playing()) return screen.pause();
    if (extension.play?.()) return;
    if (screen.frame() === scene.reel.frames - 1) screen.seek(0);
    screen.play();
  }
  function step(sign, event) {
    screen.pause();
    screen.seek(screen.frame() + sign * (event?.shiftKey ? Math.round(scene.reel.fps) : 1));
  }
  function turn(list, by, round) {
    const index = list.selectedIndex + by;
    list.selectedIndex = round ? index % list.length : Math.min(Math.max(index, 0), list.length - 1);
    list.onchange();
  }
  const select = (name, onchange, ...options) =>
    html("select", {"aria-label": name, title: name, onchange}, ...options);
  const button = (name, onclick, text = name) =>
    html("button", {"aria-label": name, title: name, onclick}, text);
  const videos = select("Video", async () => {
    if ((await ask({do: "open", video: videos.value})).failed) videos.value = scene.video;
  });
  const pairs = select("Pair", () => {
    pair = scene.pairs[pairs.selectedIndex]?.slice(0, 2);
    redraw();
    extension.onpair?.();
  });
  const speeds = select("Speed", () => screen.pace(SPEEDS[speeds.selectedIndex]),
    ...SPEEDS.map(speed => html("option", speed === 1 ? {selected: ""} : {}, `${speed}×`)));
  const only = html("input", {type: "checkbox", onchange: () => redraw()});
  const onlyLabel = html("label", {}, only, " only this pair");
  const playButton = html("button", {class: "mf-play", onclick: toggle}, "Play");
  const position = html("span", {class: "mf-position"}, "");
  const remark = html("i", {style: "margin-left: auto"});
  const note = html("p", {class: "mf-note", role: "status"});
  const waiting = html("p", {class: "mf-note mf-failed", hidden: ""},
    "The kernel does not answer. Wait for any running cell; after a restart, run this cell again.");

  const extension = extend({
    ask, screen, say, redraw, ofPair, shownRows, only,
    scene: () => scene, pair: () => pair, line: () => line,
  });
  const line = timeline({
    bare: true, onview: () => scene && plot(), onedit: extension.onedit,
    onseek: time => screen.seek(screen.frameAt(time)),
  });
  const commands = [
    {keys: [" "], text: "Play or pause", run: toggle},
    {keys: ["arrowleft"], text: "Frame back", repeats: true, run: event => step(-1, event)},
    {keys: ["arrowright"], text: "Frame on (Shift: a second)", repeats: true, run: event => step(1, event)},
    {keys: ["["], text: "Slower", run: () => turn(speeds, -1)},
    {keys: ["]"], text: "Faster", run: () => turn(speeds, 1)},
    {keys: ["p"], text: "Next pair", run: () => turn(pairs, 1, true)},
    {keys: ["v"], text: "Next video", run: () => turn(videos, 1, true)},
    ...line.commands,
  ];
  // Jupyter would take `a` for a new cell. The attribute keeps keys from it while we have the focus.
  const root = html("div", {class: "mf-player", tabindex: 0, "data-lm-suppress-shortcuts": "true"},
    html("div", {class: "mf-bar"}, videos, pairs, onlyLabel, ...extension.top ?? []),
    screen.canvas,
    html("div", {class: "mf-bar"}, playButton, button("Frame back", () => step(-1), "‹"),
      button("Frame on", () => step(1), "›"), speeds, position, remark),
    ...extension.middle ?? [], line.root, ...extension.bottom ?? [], note, waiting,
    keyList([...extension.listed ?? [], ...commands]),
    html("p", {class: "mf-hint"}, "Click the player to use the keys."));
  root.onkeydown = event => {
    const control = event.target.closest("input, select, button, summary");
    const its = control && (!control.matches("button") || [" ", "Enter"].includes(event.key));
    if (its) event.stopPropagation();
    else if (scene) obey([...extension.commands?.() ?? [], ...commands], event);
  };
  // After a click the keys should work at once, and Space should not press that button again.
  const refocus = () => root.focus({preventScroll: true});
  root.onclick = event => { if (event.detail && event.target.closest("button, [type=checkbox], [type=range]")) refocus(); };
  let pointed = false;
  root.onpointerdown = () => { pointed = true; };
  root.addEventListener("keydown", () => { pointed = false; }, true);
  root.onchange = event => { if (pointed && event.target.matches(".mf-bar > select")) refocus(); };
  element.append(root);
  ask({do: "scene"});
  return () => { screen.pause(); extension.close?.(); disconnect(); };
}
