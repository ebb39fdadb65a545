// The report's clip player, tables and ethograms. The data is one block of JSON, and only what is
// in view becomes elements, so 500 videos open about as fast as five. Text reaches the page through
// `append`, which never reads it as markup.
"use strict";
const dom = globalThis.document;
const $ = (selector, root = dom) => root.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const fill = (node, attributes, children) => {
  for (const [name, value] of Object.entries(attributes))
    if (typeof value === "function") node[name] = value;
    else node.setAttribute(name, value);
  node.append(...children);
  return node;
};
const html = (tag, attributes = {}, ...children) =>
  fill(dom.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(dom.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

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

// An ethogram looks like that of `plot_ethogram`: labels are pale bands, and bouts are dark bars.
// Spans come as the milliseconds from one edge to the next, which are short numbers.
const WIDTH = 1092, LEFT = 270, RIGHT = 1076, TOP = 36;
const short = (text, most) => [...text].length > most
  ? [...text].slice(0, most - 1).join("") + "…" : text;
function seconds(steps) {
  const spans = [];
  for (let k = 0, at = 0; k < steps.length; k += 2)
    spans.push([(at += steps[k]) / 1000, (at += steps[k + 1]) / 1000]);
  return spans;
}
function ethogram(index, [from, to], marked) {
  const video = data.videos[index], picture = svg("svg", {role: "img", "aria-label": video.title});
  const x = t => LEFT + (RIGHT - LEFT) * (Math.min(Math.max(t, from), to) - from) / (to - from);
  const add = (...parts) => picture.appendChild(svg(...parts));
  const bar = ([a, b], y, height, more, ...inside) => b > from && a < to && add("rect",
    {x: x(a), width: Math.max(x(b) - x(a), 1), y: y - height / 2, height, ...more}, ...inside);
  const pitch = video.rows.length > 24 ? 16 : 22;
  let bottom = TOP;
  const heights = video.rows.map(([who], k) =>
    (bottom += pitch + (k && who !== video.rows[k - 1][0] ? 8 : 0)) - pitch / 2);
  const band = (span, more) => bar(span, (TOP + bottom) / 2, bottom - TOP, more);

  add("text", {y: 18, "font-weight": 600, "font-size": 14}, short(video.title, 60));
  const keys = [["bout", 6, "#333"], ...video.labelled ? [["label", 14, "#bbb"]] : []];
  const unscored = seconds(video.unscored), outside = seconds(video.outside);
  const unlisted = video.rows.some(row => (video.labelled && !row[3]) || row[5].length);
  if (unscored.length || unlisted) keys.push(["not scored", 14, "#eef0f2"]);
  if (video.rows.some(row => row[4].length)) keys.push(["animal absent", 14, "#f3dde3"]);
  if (outside.length) keys.push(["outside trial", 14, "#f6ead0"]);
  keys.reverse().reduce((right, [name, height, fill]) => {
    const left = right - 7 * name.length;
    add("rect", {x: left - 22, y: 14 - height / 2, width: 18, height, fill});
    add("text", {x: left, y: 18, class: "faint"}, name);
    return left - 34;
  }, RIGHT);
  for (const span of unscored) band(span, {fill: "#eef0f2"});
  for (const span of outside) band(span, {fill: "#f6ead0", opacity: .7});
  const power = 10 ** Math.floor(Math.log10((to - from) / 10));
  const step = power * [1, 2, 5, 10].find(k => (to - from) / (power * k) <= 12);
  for (let k = Math.ceil(from / step); k * step <= to; k++) {
    const at = x(k * step);
    add("line", {x1: at, x2: at, y1: TOP, y2: bottom + 4, stroke: "#e4e8eb"});
    add("text", {x: at, y: bottom + 18, "text-anchor": "middle", class: "faint"},
      +(k * step).toFixed(3));
  }
  add("text", {x: LEFT - 24, y: bottom + 18, "text-anchor": "end", class: "faint"}, "Time (s)");
  if (marked) band(marked, {class: "marked", fill: "none", stroke: "#222", "stroke-dasharray": 4});

  video.rows.forEach(([who, action, found, truth, absent, unknown], k) => {
    const y = heights[k], name = data.actions[action], animals = data.names[who];
    const fill = data.colors[action % data.colors.length];
    if (!k || who !== video.rows[k - 1][0]) {
      const top = y - pitch / 2 - 4;
      add("line", {x1: 0, x2: RIGHT, y1: top, y2: top, stroke: "#d9dee3"});
      add("text", {y: y + 4, "font-weight": 600}, short(animals, 22), svg("title", {}, animals));
    }
    add("text", {x: LEFT - 8, y: y + 4, "text-anchor": "end"},
      short(name, 16), svg("title", {}, name));
    if (video.labelled && !truth) bar([from, to], y, pitch, {fill: "#eef0f2"});
    for (const span of seconds(unknown)) bar(span, y, pitch, {fill: "#eef0f2", class: "unknown"});
    for (const span of seconds(absent)) bar(span, y, pitch, {fill: "#f3dde3", class: "absent"});
    const clips = data.clips.filter(clip => clip.video === index && clip.row === k);
    const opens = clip => clip ? {class: "clip", onclick: () => play(clip)} : {};
    for (const [kind, steps, height, opacity] of
      [["label", truth || [], pitch - 4, .3], ["bout", found, 7, 1]])
      for (const [a, b] of seconds(steps)) {
        const more = opens(clips.find(clip => clip.start < b && clip.stop > a));
        const tip = svg("title", {}, `${name} (${kind}), ${a.toFixed(2)} to ${b.toFixed(2)} s`);
        bar([a, b], y, height, {fill, opacity, "data-kind": kind, ...more}, tip);
      }
    for (const clip of clips) if (clip.stop > from && clip.start < to)
      add("path", {d: `M${x(clip.start) - 11} ${y - 6}v12l10 -6z`, ...opens(clip)},
        svg("title", {}, "Play the clip"));
  });
  picture.setAttribute("viewBox", `0 0 ${WIDTH} ${bottom + 28}`);

  const time = event => {
    const box = picture.getBoundingClientRect();
    const at = (event.clientX - box.left) * WIDTH / box.width;
    return from + (to - from) * Math.min(Math.max((at - LEFT) / (RIGHT - LEFT), 0), 1);
  };
  let anchor = null, dragged = null;
  const range = event => [anchor, time(event)].sort((a, b) => a - b);
  picture.onpointerdown = event => { anchor = time(event); };
  picture.onpointermove = event => {
    if (dragged) dragged.remove();
    if (anchor !== null && event.buttons)
      dragged = band(range(event), {opacity: .12, "pointer-events": "none"});
  };
  picture.onpointerup = event => {
    const [a, b] = range(event);
    if (anchor !== null && x(b) - x(a) > 8 && b - a > .1)
      $("#ethogram").replaceChildren(ethogram(index, [a, b], marked));
    anchor = null;
  };
  return picture;
}

const chooser = $("#video");
function show(index, marked = null) {
  const length = data.videos[index].seconds;
  const pad = marked && Math.max((marked[1] - marked[0]) / 2, 3);
  const view = marked
    ? [Math.max(marked[0] - pad, 0), Math.min(marked[1] + pad, length)] : [0, length];
  chooser.selectedIndex = index;
  $("#previous").disabled = !index;
  $("#next").disabled = index === data.videos.length - 1;
  $("#ethogram").replaceChildren(ethogram(index, view, marked));
}
chooser.append(...data.videos.map(video => html("option", {}, video.title)));
chooser.onchange = $("#whole").onclick = () => show(chooser.selectedIndex);
$("#previous").onclick = () => show(chooser.selectedIndex - 1);
$("#next").onclick = () => show(chooser.selectedIndex + 1);
addEventListener("beforeprint", () => {
  const shown = data.videos.length > 30 ? [chooser.selectedIndex] : [...data.videos.keys()];
  $("#printed").replaceChildren(...shown.map(k => ethogram(k, [0, data.videos[k].seconds])));
});
addEventListener("afterprint", () => $("#printed").replaceChildren());
show(data.clips.length ? data.clips[0].video : 0);
dom.querySelectorAll("[data-table]").forEach(makeTable);
