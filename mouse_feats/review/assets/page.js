// The report's clip player and ethograms, and the links between them and its tables. The data is
// one block of JSON, and only what is in view becomes elements, so 500 videos open quickly.
import {dom, html} from "./dom.js";
import {breakable, carry, table} from "./table.js";
import {timeline} from "./timeline.js";

const $ = (selector, root = dom) => root.querySelector(selector);
const data = JSON.parse($("#data").textContent);

const player = $("#player"), film = $("video", player);
function play(clip) {
  $("h3", player).textContent = clip.title;
  $("p", player).hidden = true;
  film.src = clip.link;
  player.showModal();
  film.play().catch(() => {});
}
film.onerror = () => { $("p", player).hidden = false; };
player.onclose = () => film.pause();
player.onclick = event => { if (event.target === player) player.close(); };

for (const figure of dom.querySelectorAll(".plots figure"))
  carry($(".svg", figure), $("img", figure).src.split(",")[1], false);

// Spans come as the milliseconds from one edge to the next, which are short numbers.
function seconds(steps) {
  const spans = [];
  for (let k = 0, at = 0; k < steps.length; k += 2)
    spans.push([(at += steps[k]) / 1000, (at += steps[k + 1]) / 1000]);
  return spans;
}
function ethogram(index, marked) {
  const video = data.videos[index];
  const rows = video.rows.map(([who, action, layers], key) => {
    const clips = data.clips.filter(clip => clip.video === index && clip.row === key);
    const spans = Object.entries(layers).map(([kind, steps]) => [kind, seconds(steps)]);
    return {
      key, clips, who: data.names[who], name: data.actions[action],
      color: data.colors[action % data.colors.length],
      layers: {...Object.fromEntries(spans), clip: clips.map(clip => [clip.start, clip.stop])},
    };
  });
  const bands = {outside: seconds(video.outside), stretch: marked ? [marked] : []};
  return {length: video.seconds, rows, bands};
}
const line = timeline({onopen(row, [start, stop]) {
  const clip = row.clips.find(one => one.start < stop && one.stop > start);
  if (clip) play(clip);
}});
$("#ethogram").append(line.root);

const chooser = $("#video");
function showVideo(index, marked) {
  const length = data.videos[index].seconds;
  const pad = marked && Math.max((marked[1] - marked[0]) / 2, 3);
  const view = marked
    ? [Math.max(marked[0] - pad, 0), Math.min(marked[1] + pad, length)] : [0, length];
  chooser.selectedIndex = index;
  $("#drawn").replaceChildren(...breakable(data.videos[index].title));
  $(".mf-rows", line.root).setAttribute("aria-label", `Timeline of ${data.videos[index].title}`);
  $("#previous").disabled = !index;
  $("#next").disabled = index === data.videos.length - 1;
  line.show(ethogram(index, marked), view);
  line.follow(marked?.[0] ?? 0);
}
chooser.append(...data.videos.map(video => html("option", {}, video.title)));
addEventListener("beforeprint", () => {
  const shown = data.videos.length > 30 ? [chooser.selectedIndex] : [...data.videos.keys()];
  $("#printed").replaceChildren(...shown.map(index => {
    const whole = timeline();
    whole.show(ethogram(index), [0, data.videos[index].seconds]);
    return html("figure", {}, html("h3", {}, data.videos[index].title), whole.root);
  }));
  if (shown.length < data.videos.length)
    $("#printed").append(html("p", {}, `This is one of ${data.videos.length} videos.`));
});
addEventListener("afterprint", () => $("#printed").replaceChildren());

// All that a reader has chosen is one `state`, which is kept in the browser's history. Controls and
// drawings are both set from it, so they agree after Back, Forward and a reload.
const {history} = globalThis;
let state = {report: data.digest, video: data.clips[0]?.video ?? 0, views: {}};
function keep(change, how = "replaceState") {
  state = {...state, focus: null, ...change};
  try {
    history[how](state, "");
  } catch { /* A sandboxed frame may have no history, and Safari limits how often it is written. */ }
}
function choose(video, marked = null, how) {
  keep({video, marked}, how);
  showVideo(video, marked);
}
chooser.onchange = () => choose(chooser.selectedIndex);
$("#previous").onclick = () => choose(state.video - 1);
$("#next").onclick = () => choose(state.video + 1);

function followLink(key, row) {
  if (data.tables[key].clips) return play(data.clips[row]);
  const [video, start, stop] = data.tables[key].places.map(place => place[row]);
  keep({focus: [key, row]});
  choose(video, start === undefined ? null : [start, stop], "pushState");
  $("#ethograms").scrollIntoView();
  $(".mf-rows", line.root).focus({preventScroll: true});
}
const tables = Object.fromEntries(Object.entries(data.tables).map(([key, content]) =>
  [key, table($(`[data-table="${key}"]`), content, data.pageRows, {
    onlink: row => followLink(key, row),
    onview(view) {
      keep({views: {...state.views, [key]: view}});
      tables[key].show(view);
    },
  })]));

function restore() {
  // A link to a section starts with no state, and a report that was written anew has other rows.
  if (history.state?.report === data.digest) state = history.state;
  else keep({});
  showVideo(state.video, state.marked);
  for (const key in tables) tables[key].show(state.views[key]);
  const [key, row] = state.focus ?? [];
  if (key) setTimeout(() => tables[key].focus(row));  // after the browser has moved it
}
addEventListener("popstate", restore);
restore();
