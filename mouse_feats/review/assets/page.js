// The report's clip player, tables and ethograms. The data is one block of JSON, and only what is
// in view becomes elements, so 500 videos open about as fast as five.
import {dom, html} from "./dom.js";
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

// A table's column is a list of distinct texts and a list of indices into it. A filter is matched
// against the distinct texts once, and every word of it must occur somewhere in a row.
const collator = new Intl.Collator("en", {numeric: true});
function makeTable(box) {
  const {columns, places, clips} = data.tables[box.dataset.table];
  const every = columns[0].codes.map((_, row) => row), paged = every.length > 20;
  let order = every, rows = every, page = 0, size = paged ? data.pageRows : 20;
  const text = (column, row) => column.texts[column.codes[row]];

  function cell(column, row) {
    const value = text(column, row);
    if (column.number) {
      const [, figure, interval = ""] = value.match(/^([^[]*)(.*)$/);
      return html("td", {class: "number"}, figure, html("small", {}, interval));
    }
    if (!column.link) return html("td", {title: value}, value);
    const onclick = () => {
      if (clips) return play(data.clips[row]);
      const [video, start, stop] = places.map(place => place[row]);
      show(video, start === undefined ? null : [start, stop]);
      $("#ethograms").scrollIntoView();
    };
    return html("td", {title: value}, html("button", {class: "link", onclick}, value));
  }
  function draw() {
    const first = page * size, shown = rows.slice(first, first + size);
    $("tbody", box).replaceChildren(
      ...shown.map(row => html("tr", {}, ...columns.map(column => cell(column, row)))));
    count.textContent = rows.length
      ? `${first + 1} to ${first + shown.length} of ${rows.length.toLocaleString("en")}`
      : "No row matches";
    back.disabled = !page;
    on.disabled = first + size >= rows.length;
  }
  function filter() {
    const words = input.value.toLowerCase().split(" ").filter(Boolean);
    const named = columns.filter(column => !column.number);
    const hits = words.map(word =>
      named.map(c => c.texts.map(t => t.toLowerCase().includes(word))));
    rows = order.filter(row => hits.every(hit => named.some((c, k) => hit[k][c.codes[row]])));
    page = 0;
    draw();
  }
  function sort(column, head) {
    const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heads) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const ranks = new Map([...column.texts].sort(collator.compare).map((t, k) => [t, k]));
    const keys = column.texts.map(t =>
      column.number ? parseFloat(t.replace(">", "")) : ranks.get(t));
    order = [...order].sort((a, b) => {
      const x = keys[column.codes[a]], y = keys[column.codes[b]];
      return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y);
    });
    filter();
  }

  const heads = [...box.querySelectorAll("th")];
  heads.forEach((head, k) => {
    head.classList.toggle("number", columns[k].number);
    head.replaceChildren(html("button", {onclick: () => sort(columns[k], head)}, head.textContent));
  });
  const input = html("input",
    {type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: filter});
  const count = html("span", {class: "count"});
  const back = html("button", {onclick: () => { page--; draw(); }}, "Previous");
  const on = html("button", {onclick: () => { page++; draw(); }}, "Next");
  if (paged) {
    $("h3", box).after(input);
    $(".scroll", box).after(html("div", {class: "bar pager"}, count, back, on));
  }
  let kept;
  addEventListener("beforeprint", () => { kept = [page, size]; page = 0; size = 50; draw(); });
  addEventListener("afterprint", () => { [page, size] = kept; draw(); });
  draw();
}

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
function show(index, marked = null) {
  const length = data.videos[index].seconds;
  const pad = marked && Math.max((marked[1] - marked[0]) / 2, 3);
  const view = marked
    ? [Math.max(marked[0] - pad, 0), Math.min(marked[1] + pad, length)] : [0, length];
  chooser.selectedIndex = index;
  $("#previous").disabled = !index;
  $("#next").disabled = index === data.videos.length - 1;
  line.show(ethogram(index, marked), view);
  line.follow(marked?.[0] ?? 0);
}
chooser.append(...data.videos.map(video => html("option", {}, video.title)));
chooser.onchange = () => show(chooser.selectedIndex);
$("#previous").onclick = () => show(chooser.selectedIndex - 1);
$("#next").onclick = () => show(chooser.selectedIndex + 1);
addEventListener("beforeprint", () => {
  const shown = data.videos.length > 30 ? [chooser.selectedIndex] : [...data.videos.keys()];
  $("#printed").replaceChildren(...shown.map(index => {
    const whole = timeline();
    whole.show(ethogram(index), [0, data.videos[index].seconds]);
    return html("figure", {}, html("h3", {}, data.videos[index].title), whole.root);
  }));
});
addEventListener("afterprint", () => $("#printed").replaceChildren());
show(data.clips.length ? data.clips[0].video : 0);
dom.querySelectorAll("[data-table]").forEach(makeTable);
