// What `annotate` adds to the player. The rows that are shown are exactly the behaviours that a
// confirmation speaks for, in the stretch that is shaded blue.
import {html, keyName} from "../../review/assets/dom.js";
import {cutTo, draft} from "./draft.js";

const ACTION_KEYS = [..."1234567890qwetydfghjkl"];
const DOUBLE_PRESS = 400;  // milliseconds
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function editor({ask, screen, say, redraw, ofPair, shownRows, only, scene, pair, line}) {
  let marks = null, key = null, list = null, stretch = null, actions = [], lastShown = 0;
  let busy = false, polling = null, holding = null, warned = null;
  const drafts = new Map();  // edits left behind, by scene
  const opened = new Map();  // where running actions began, by row
  const confirmed = new Map();  // what was on screen before each confirmation, for its undo
  const edited = () => opened.size > 0 || marks.edited();
  const shownKeys = () => shownRows().map(row => row.key);
  const rowOf = action => shownRows().find(row => row.name === action && ofPair(row));
  const root = () => panel.closest(".mf-player"), refocus = () => root().focus({preventScroll: true});
  const nearest = time => {
    const frame = screen.frameAt(time);
    return frame + Number(time - screen.seconds(frame) > screen.seconds(frame + 1) - time);
  };
  const running = (start, frame = screen.frame()) => [Math.min(start, frame), Math.max(start, frame) + 1];

  // A row may be scrolled out of sight, so all that a confirmation would store is also put in words.
  function summarize() {
    const told = !stretch ? [] : [false, true].flatMap(proposed => {
      const parts = shownRows().flatMap(({key: row, who, name}) => {
        const count = marks.bouts([row], stretch, proposed).length + (!proposed && opened.has(row));
        return count ? `${who} ${name}${count > 1 ? ` ×${count}` : ""}` : [];
      });
      const title = html("b", {}, proposed ? "Proposed: " : "Marked: ");
      return proposed && !parts.length ? [] : html("div", {}, title, parts.join(", ") || "nothing");
    });
    summary.replaceChildren(...told, ...stretch ? [] : ["Mark what you watch with I and O, and confirm it.",
      scene().blind ? "" : " The button under the timeline brings clips."]);
  }
  function status() {
    const here = opened.size || shownRows().some(marks.differs), left = edited() || drafts.size;
    const elsewhere = edited() ? "other pairs" : counted(drafts.size, "other place");
    state.textContent = here ? "Unconfirmed edits" : left ? `Unconfirmed edits in ${elsewhere}`
      : scene().clip?.done ? "Saved" : "";
    state.className = left ? "mf-unconfirmed" : "mf-saved";
    for (const {name, button} of actions) button.ariaPressed = opened.has(rowOf(name)?.key);
    summarize();
  }
  function refresh() {
    warned = null;
    redraw();
    status();
  }
  function stop(row, frame) {
    if (!marks.put(row, ...running(opened.get(row), frame))) say("That is outside the clip.", true);
    opened.delete(row);
  }
  const stopAll = frame => [...opened.keys()].forEach(row => stop(row, frame));
  function toggle(action) {
    const row = rowOf(action);
    if (!row) return say(`The chosen pair is not watched for ${action} here.`, true);
    say();
    if (opened.has(row.key)) stop(row.key); else opened.set(row.key, screen.frame());
    refresh();
    line().choose(row.key);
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

  // A double press must not confirm the clip that follows, nor answer a warning. So verdicts are
  // held from then until a moment after the picture is there.
  function hold(held) {
    clearTimeout(holding);
    holding = null;
    for (const button of buttons.slice(0, 3)) button.ariaDisabled = held;
  }
  const isHeld = () => buttons[0].ariaDisabled === "true";
  const release = () => { holding ??= setTimeout(hold, DOUBLE_PRESS, false); };
  async function request(message) {
    panel.ariaBusy = busy = true;
    screen.pause();
    const answer = await ask(message);
    panel.ariaBusy = busy = false;
    return answer;
  }
  function warning(which, own, proposals) {
    if (which === "marks" && proposals.length)
      return `This drops ${counted(proposals.length, "proposal")}. Press Enter again to do so, or A to keep them.`;
    if (which === "none" && own.length)
      return `This removes ${counted(own.length, "marked bout")}. Press N again to do so.`;
  }
  async function confirm(which) {
    if (isHeld()) return warned || say("The clip has only just begun, so that key was ignored.");
    if (!stretch) return say("Mark the stretch that you watched first: I at its start, O at its end.", true);
    const [at, span, rows, again] = [key, stretch, shownKeys(), warned];
    screen.pause();
    stopAll();
    refresh();
    const [own, proposals] = [false, true].map(proposed => marks.bouts(rows, span, proposed));
    const doubt = warning(which, own, proposals);
    if (doubt && doubt !== again) {
      say(warned = doubt, true);
      hold(true);
      return release();
    }
    const before = marks.copy(), bouts = {marks: own, all: [...own, ...proposals], none: []}[which];
    const seen = Object.fromEntries(shownRows().map(row => [row.key, cutTo(row.layers.label, span)]));
    if (which === "none") marks.clear(rows, span);
    const {number} = await request({do: "confirm", scene: at, stretch: span, pair: only.checked ? pair() : null, seen, bouts});
    if (number) {
      confirmed.set(number, [at, before, span]);
      drafts.delete(at);
      if (at === key) marks.forget();
      if (!scene().clip) stretch = null;
    } else if (which === "none" && at === key) marks.undo();
    refresh();
  }
  async function undo() {  // a confirmation that is taken back leaves its marks, unconfirmed
    say();
    if (opened.size) opened.delete([...opened.keys()].at(-1));
    else if (!marks.undo()) {
      const [at, before, span] = confirmed.get((await request({do: "undo"})).number) ?? [];
      if (at === key) [marks, stretch] = [before, span];
      marks.rebase(scene().rows);
    }
    refresh();
  }
  function replay() {
    screen.seek(stretch[0]);
    screen.play(stretch[1]);
  }
  async function poll() {
    await ask({do: "poll", idle: !scene().clip && !edited() && !stretch && !busy});
    polling = null;
    watchRound();
  }
  function watchRound() {
    if (trainButton.disabled) polling ??= setTimeout(poll, 1000);
  }

  const command = (keys, text, run, shown = () => true) => {
    const guarded = () => busy || !shown() || run();
    const button = html("button", {"data-do": keys[0] ?? "", onclick() { refocus(); guarded(); }},
      ...keys.length ? [keyName(keys[0]), " "] : [], text);
    return {keys, name: text, run: guarded, shown, button};
  };
  const listed = [
    command(["a"], "Accept proposals", () => confirm("all"), () => scene().proposes),
    command(["enter"], "Confirm marks", () => confirm("marks")),
    command(["n"], "Nothing happened", () => confirm("none")),
    command(["s"], "Skip", () => request({do: "step", by: 1}), () => scene().list),
    command(["b"], "Back", () => request({do: "step", by: -1}), () => scene().list),
    command(["r"], "Replay", () => stretch && replay()),
    command(["u"], "Undo", undo),
    command(["x"], "Split", () => onPicked(old => marks.split(old, screen.frame()))),
    command(["delete", "backspace"], "Remove", () => onPicked(marks.remove)),
    command(["m"], "Label anywhere", () => request({do: "open"}), () => scene().clip && !scene().blind),
    command(["i"], "Stretch starts", () => mark(0), () => !scene().clip),
    command(["o"], "Stretch ends", () => mark(1), () => !scene().clip),
  ];
  const buttons = listed.map(one => one.button), actionBar = html("div", {class: "mf-bar mf-actions"});
  const state = html("span", {role: "status"}), where = html("span", {class: "mf-where"});
  const summary = html("div", {class: "mf-summary"});
  const name = html("input", {placeholder: "New action", "aria-label": "New action", size: 11, required: ""});
  const kind = html("select", {"aria-label": "Kind of action"},
    ...[["solo", "One animal does it"], ["directed", "One does it to another"], ["undirected", "Two do it together"]]
      .map(([text, title]) => html("option", {title}, text)));
  const naming = html("form", {class: "mf-bar", async onsubmit(event) {
    event.preventDefault();
    if (busy || (await request({do: "name", action: name.value, kind: kind.value})).failed) return;
    name.value = "";
    refocus();
  }}, name, kind, html("button", {}, "Add"));
  const panel = html("div", {class: "mf-panel"},
    actionBar, naming, html("div", {class: "mf-bar mf-verdicts"}, ...buttons), summary);
  const trainButton = html("button", {class: "mf-train", onclick() { refocus(); ask({do: "train"}); }});
  const progress = html("span", {class: "mf-progress", role: "status"}), totals = html("table", {class: "mf-totals"});

  function showActions(given) {  // an action keeps its key from video to video, while keys last
    const asked = name => given.rows.some(row => row.name === name);
    actions = given.actions.filter(([name]) => given.actions.length <= ACTION_KEYS.length || asked(name))
      .map(([name, color], k) => {
        const one = command(ACTION_KEYS.slice(k, k + 1), name, () => toggle(name));
        one.button.style.setProperty("--color", color);
        return one;
      });
    actionBar.replaceChildren(...actions.filter(one => asked(one.name)).map(one => one.button));
    if (!given.rows.length) actionBar.append("Name an action to score:");
    const cells = (tag, texts) => html("tr", {}, ...texts.map(text => html(tag, {}, text)));
    totals.replaceChildren(...!given.totals.length ? [] : [
      cells("th", ["", ...given.totals.map(([action]) => action)]),
      cells("td", ["Minutes labelled", ...given.totals.map(([, minutes]) => minutes.toFixed(2))]),
      cells("td", ["Bouts", ...given.totals.map(([, , bouts]) => bouts)])]);
  }
  function enter(given) {
    stopAll(lastShown);
    if (marks?.edited()) drafts.set(key, marks);
    if (list !== given.list) {  // the clips of an earlier list cannot be gone back to
      for (const [at, left] of drafts) if (left.bounds[1] < Infinity) drafts.delete(at);
      if (root().matches(":focus-within")) root().scrollIntoView();
    }
    [key, list, stretch] = [given.key, given.list, given.clip?.frames ?? null];
    marks = drafts.get(key) ?? draft(stretch ?? [0, Infinity]);
    drafts.delete(key);
    hold(Boolean(given.clip));
  }
  function onscene(given, moved) {
    if (moved) enter(given);
    marks.rebase(given.rows);
    warned = null;
    if (given.clip) only.checked = false;
    only.disabled = Boolean(given.clip);
    where.textContent = given.clip?.title ?? "Anywhere in the video";
    for (const {button, shown} of listed) button.hidden = !shown();
    trainButton.hidden = given.blind;
    showActions(given);
    status();
    if (!moved || !given.clip) return;
    replay();
    const [[row] = []] = [true, false].flatMap(proposed => marks.bouts(shownKeys(), stretch, proposed));
    if (row) Promise.resolve().then(() => line().choose(row));  // once the rows are drawn
    return [screen.seconds(stretch[0]) - 1, screen.seconds(stretch[1]) + 1];
  }
  only.addEventListener("change", status);
  return {
    top: [where, state], middle: [panel],
    bottom: [html("div", {class: "mf-bar mf-round"}, trainButton, progress, html("div", {class: "mf-scroll"}, totals))],
    commands: () => [...listed, ...actions],
    onscene,
    onpair() {
      status();
      for (const row of shownRows().filter(ofPair).reverse()) line().choose(row.key);  // into view
    },
    onnews({round}) {
      if (!round) return;
      [trainButton.textContent, trainButton.disabled, progress.textContent] = round;
      watchRound();
    },
    onshow(frame) {
      if (!marks || key !== scene().key) return;
      lastShown = frame;
      if (isHeld()) release();
      if (opened.size) redraw();
    },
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
      if (busy || (span && !span[2])) return refresh();  // the action is still running
      const [start, end] = range.map(nearest);
      if (marks.put(row.key, start, Math.max(end, start + 1), span?.[2])) say();
      else say("That is outside the clip.", true);
      refresh();
      screen.pause();
      screen.seek(Math.max(start, marks.bounds[0]));
    },
    close: () => clearTimeout(polling),
  };
}
