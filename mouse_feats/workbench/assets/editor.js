// What `annotate` adds to the player. The rows that are shown are exactly the behaviours that a
// confirmation speaks for, in the stretch that is shaded blue.
import {html, keyName} from "../../review/assets/dom.js";
import {draft} from "./draft.js";

const ACTION_KEYS = [..."1234567890qwetydfghjkl"];

export function editor({ask, screen, say, redraw, ofPair, shownRows, only, scene, pair, line}) {
  let marks = null, key = null, stretch = null, busy = false, polling = null;
  const drafts = new Map(), opened = new Map();  // edits left behind; where running actions began
  const edited = () => opened.size > 0 || scene().rows.some(marks.differs);
  const rowOf = action => shownRows().find(row => row.name === action && ofPair(row));
  const nearest = time => {
    const frame = screen.frameAt(time);
    return frame + Number(time - screen.seconds(frame) > screen.seconds(frame + 1) - time);
  };
  const running = (start, frame = screen.frame()) => [Math.min(start, frame), Math.max(start, frame) + 1];

  function refresh() {
    redraw();
    status();
  }
  function status() {
    const {clip, actions} = scene(), count = shownRows().filter(marks.differs).length + opened.size;
    state.textContent = count ? "Unconfirmed edits" : edited() ? "Unconfirmed edits in other pairs"
      : clip?.done ? "Saved" : "";
    marks.left = edited();
    state.className = edited() ? "mf-unconfirmed" : "mf-saved";
    actionBar.replaceChildren(...actions.map(([name, color], k) => html("button", {
      style: `--color: ${color}`, "aria-pressed": opened.has(rowOf(name)?.key), onclick: () => toggle(name),
    }, ...ACTION_KEYS[k] ? [keyName(ACTION_KEYS[k]), " "] : [], name)), naming);
    acceptButton.hidden = !scene().proposes;
  }
  function toggle(action) {
    const row = rowOf(action);
    if (!row) return say(`The chosen pair is not watched for ${action} here.`, true);
    if (opened.has(row.key)) {
      marks.put(row.key, ...running(opened.get(row.key)));
      opened.delete(row.key);
    } else opened.set(row.key, screen.frame());
    line().choose(row.key);
    refresh();
  }
  function onPicked(change) {
    const {span} = line().picked();
    if (!span?.[2]) return say("Click a bout first, or go to it with the keys.", true);
    change(span[2]);
    refresh();
  }
  function mark(edge) {  // of the stretch that was watched
    if (scene().clip) return;
    const frame = screen.frame(), [from, to] = stretch ?? [frame, frame + 1];
    stretch = edge ? [Math.min(from, frame), frame + 1] : [frame, Math.max(to, frame + 1)];
    refresh();
  }

  async function request(message) {  // a second key press must not land on the clip that follows
    if (busy) return {failed: true};
    busy = true;
    screen.pause();
    const answer = await ask(message);
    busy = false;
    return answer;
  }
  async function confirm(which) {
    if (busy) return;
    if (!stretch) return say("Mark the stretch that you watched first: I at its start, O at its end.", true);
    for (const [row, start] of opened) marks.put(row, start, stretch[1]);
    opened.clear();
    const [own, at, span, rows] = [marks, key, stretch, shownRows().map(row => row.key)];
    const bouts = marks.bouts(rows, span, which);
    const {failed} = await request({do: "confirm", scene: at, stretch: span, pair: only.checked ? pair() : null, bouts});
    if (!failed) {
      own.settle(rows, span, bouts);
      if (at !== key) drafts.delete(at);
      else if (!scene().clip) stretch = null;
    }
    refresh();
  }
  function undo() {
    if (opened.size) opened.delete([...opened.keys()].at(-1));
    else if (!marks.undo()) return request({do: "undo"});
    refresh();
  }
  function replay() {
    screen.seek(stretch[0]);
    screen.play(stretch[1]);
  }
  async function poll() {
    const idle = !scene().clip && !edited() && !stretch;
    await ask({do: "poll", idle});
    polling = null;
    watchRound();
  }
  function watchRound() {
    if (trainButton.disabled) polling ??= setTimeout(poll, 1000);
  }

  const listed = [
    {keys: ["a"], text: "Accept proposals", run: () => scene().proposes && confirm("all")},
    {keys: ["enter"], text: "Confirm my marks", run: () => confirm("marks")},
    {keys: ["n"], text: "Nothing happened", run: () => confirm("none")},
    {keys: ["s"], text: "Skip", run: () => request({do: "step", by: 1})},
    {keys: ["b"], text: "Back", run: () => request({do: "step", by: -1})},
    {keys: ["u"], text: "Undo", run: undo},
    {keys: ["x"], text: "Split", run: () => onPicked(old => marks.split(old, screen.frame()))},
    {keys: ["delete", "backspace"], text: "Delete", run: () => onPicked(marks.remove)},
    {keys: ["r"], text: "Replay", run: () => stretch && replay()},
    {keys: ["i"], text: "Stretch starts", run: () => mark(0)},
    {keys: ["o"], text: "Stretch ends", run: () => mark(1)},
  ];
  const buttons = listed.map(({keys, text, run}) =>
    html("button", {"data-do": keys[0], onclick: run}, keyName(keys[0]), " ", text));
  const [acceptButton] = buttons, actionBar = html("div", {class: "mf-bar mf-actions"});
  const state = html("span", {role: "status"}), where = html("span", {class: "mf-where"});
  const name = html("input", {placeholder: "New action", "aria-label": "New action", size: 11, required: ""});
  const kind = html("select", {"aria-label": "Kind of action"},
    ...["solo", "directed", "undirected"].map(text => html("option", {}, text)));
  const naming = html("form", {async onsubmit(event) {
    event.preventDefault();
    const root = naming.closest(".mf-player");
    if (!(await request({do: "name", action: name.value, kind: kind.value})).failed) name.value = "";
    root.focus({preventScroll: true});
  }}, name, kind, html("button", {}, "Add"));
  const trainButton = html("button", {class: "mf-train", onclick: () => request({do: "train"})});
  const progress = html("span", {role: "status"}), totals = html("table", {class: "mf-totals"});

  function onscene(given, moved) {
    if (moved) {
      if (marks?.left) drafts.set(key, marks); else drafts.delete(key);
      [key, stretch] = [given.key, given.clip?.frames ?? null];
      opened.clear();
    }
    if (given.undone) drafts.delete(key);
    if (moved || given.undone) marks = drafts.get(key) ?? draft(given.rows, given.clip?.frames ?? [0, Infinity]);
    if (given.clip) only.checked = false;
    only.disabled = Boolean(given.clip);
    where.textContent = given.clip?.title ?? "Anywhere in the video";
    for (const one of buttons.slice(-2)) one.hidden = Boolean(given.clip);
    for (const one of buttons.slice(3, 5)) one.hidden = !given.clips;
    const cells = (tag, texts) => html("tr", {}, ...texts.map(text => html(tag, {}, text)));
    totals.replaceChildren(...!given.totals.length ? [] : [
      cells("th", ["", ...given.totals.map(([action]) => action)]),
      cells("td", ["Minutes labelled", ...given.totals.map(([, minutes]) => minutes.toFixed(1))]),
      cells("td", ["Bouts", ...given.totals.map(([, , bouts]) => bouts)])]);
    status();
    if (!moved || !given.clip) return;
    replay();
    return [screen.seconds(stretch[0]) - 1, screen.seconds(stretch[1]) + 1];
  }
  return {
    top: [where, state], middle: [actionBar],
    bottom: [html("div", {class: "mf-bar mf-verdicts"}, ...buttons),
      html("div", {class: "mf-bar"}, trainButton, progress), html("div", {class: "mf-scroll"}, totals)],
    commands: () => [...listed, ...scene().actions.slice(0, ACTION_KEYS.length).map(([action], k) =>
      ({keys: [ACTION_KEYS[k]], run: () => toggle(action)}))],
    onscene,
    onnews({round}) {
      if (!round) return;
      [trainButton.textContent, trainButton.disabled, progress.textContent] = round;
      watchRound();
    },
    onshow() { if (opened.size) redraw(); },
    stretch: () => stretch ? [stretch] : [],
    play() {  // inside a clip, playing stops at its end
      if (!scene().clip || screen.frame() >= stretch[1]) return false;
      if (screen.frame() === stretch[1] - 1) replay(); else screen.play(stretch[1]);
      return true;
    },
    row(row) {
      const layers = {...row.layers, ...marks.layers(row)};
      if (opened.has(row.key)) layers.edit.push(running(opened.get(row.key)));
      return {layers, editable: true};
    },
    onedit(row, span, range) {
      if (span && !span[2]) return refresh();  // the action is still running
      const [start, stop] = range.map(nearest);
      marks.put(row.key, start, Math.max(stop, start + 1), span?.[2]);
      refresh();
      screen.pause();
      screen.seek(Math.max(start, scene().clip?.frames[0] ?? 0));
    },
    close: () => clearTimeout(polling),
  };
}
