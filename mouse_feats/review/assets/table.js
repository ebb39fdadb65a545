// A table of the report. A column is a list of distinct texts and a list of indices into it, and
// only the rows in view become elements.
import {html} from "./dom.js";
import {matcher} from "./filter.js";

const collator = new Intl.Collator("en", {numeric: true});
const SHEET_WIDTH = 680;  // pixels between the margins of A4
const counted = number => number.toLocaleString("en");

// A long name may break after each of its parts, since it is often the last that differs.
export const breakable = text =>
  text.split(/(?<=_)/).flatMap((part, k) => k ? [html("wbr"), part] : [part]);

// Turns `link`, which leads to a file beside the page, into a button that saves the page's own
// copy: `base64`, and gzipped if `packed`. It then works when the page is sent alone.
export function carry(link, base64, packed) {
  const download = decodeURIComponent(link.getAttribute("href").split("/").pop());
  async function onclick() {
    const blob = new Blob([Uint8Array.from(atob(base64), letter => letter.charCodeAt(0))]);
    const body = packed ? blob.stream().pipeThrough(new DecompressionStream("gzip")) : blob;
    const href = URL.createObjectURL(await new Response(body).blob());
    html("a", {href, download}).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  }
  link.replaceWith(html("button", {class: `link ${link.className}`, onclick}, link.textContent));
}

// Brings the table in `box` to life. Its view is {text, by, sign, page}: the filter, the column and
// direction of the sort, and the page. `onview(view)` asks for another, which `show` then draws.
export function table(box, {columns, csv}, pageRows, {onview, onlink}) {
  const part = selector => box.querySelector(selector), heads = [...box.querySelectorAll("th")];
  const every = columns[0].codes.map((_, row) => row), paged = every.length > 20;
  const size = paged ? pageRows : 20, names = heads.map(head => head.textContent);
  const matching = matcher(columns.filter(column => !column.number));
  let view, rows;

  function cell(column, k, row) {
    const value = column.texts[column.codes[row]], label = {"data-label": names[k]};
    if (column.number) {
      const [figure, interval] = value.split(/ (?=\[)/);
      return html("td", {...label, class: "number"}, ...value ? [html("span", {}, figure)] : [],
        ...interval ? [" ", html("small", {}, interval)] : []);
    }
    const link = {class: "link", "data-row": row, onclick: () => onlink(row)};
    const parts = value ? breakable(value) : [];
    return html("td", {...label, class: value.length > 24 ? "long" : ""},
      ...column.link ? [html("button", link, ...parts)] : parts);
  }
  // Rows that are too wide become cards, so that no value scrolls away from its names.
  function fit() {
    box.classList.remove("cards");
    box.classList.toggle("cards", part("table").offsetWidth > box.clientWidth + 1);
  }
  function draw(first = view.page * size, most = size) {
    const shown = rows.slice(first, first + most), text = view.text.trim();
    part("tbody").replaceChildren(
      ...shown.map(row => html("tr", {}, ...columns.map((column, k) => cell(column, k, row)))));
    const range = `${counted(first + !!rows.length)} to ${counted(first + shown.length)} of`;
    const total = counted(+box.dataset.rows), matched = counted(rows.length);
    count.textContent = rows.length ? `${range} ${matched}` : "No row matches";
    extent.textContent = !text && shown.length === +box.dataset.rows ? ""
      : `${part("h3").textContent}: rows ${range} ` +
        (text ? `the ${matched} that match “${text}”, out of ${total}.` : `${total}.`);
    back.disabled = !first;
    on.disabled = first + most >= rows.length;
  }
  function sorted(some, column, sign) {
    const ranks = new Map([...column.texts].sort(collator.compare).map((t, k) => [t, k]));
    const keys = column.texts.map(t =>
      column.number ? parseFloat(t.replace(/[<>]/, "")) : ranks.get(t));
    return some.sort((a, b) => {
      const x = keys[column.codes[a]], y = keys[column.codes[b]];
      return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y);
    });
  }
  function show(given) {
    view = {text: "", page: 0, ...given};
    if (input.value !== view.text) input.value = view.text;
    rows = every.filter(matching(view.text));
    if (view.sign) rows = sorted(rows, columns[view.by], view.sign);
    heads.forEach((head, k) => head.setAttribute("aria-sort",
      k !== view.by ? "none" : view.sign > 0 ? "ascending" : "descending"));
    draw();
    fit();
  }

  const change = part => onview({...view, page: 0, ...part});
  heads.forEach((head, by) => {
    const onclick = () => change({by, sign: by === view.by ? -view.sign : 1});
    head.classList.toggle("number", columns[by].number);
    head.dataset.label = names[by];
    head.replaceChildren(html("button", {onclick}, names[by]));
  });
  const input = html("input", {
    type: "search", placeholder: "Filter", "aria-label": `Filter: ${part("h3").textContent}`,
    autocomplete: "off", oninput: () => change({text: input.value}),
  });
  const count = html("span", {class: "count", role: "status"});
  const back = html("button", {onclick: () => change({page: view.page - 1})}, "Previous");
  const on = html("button", {onclick: () => change({page: view.page + 1})}, "Next");
  const extent = html("td", {colspan: columns.length});  // in the head, which every sheet repeats
  part("thead").prepend(html("tr", {class: "extent"}, extent));
  if (csv) carry(part("a"), csv, true);
  if (paged) {
    part("h3").after(input);
    part(".scroll").after(html("div", {class: "bar pager"}, count, back, on));
  }
  addEventListener("resize", fit);
  addEventListener("beforeprint", () => {
    draw(0, rows.length > 120 ? 50 : 120);
    // One table that is too wide would shrink every sheet, so it gets sheets that lie sideways.
    box.className = "table paper squeezed";
    box.className = `table paper ${part("table").offsetWidth > SHEET_WIDTH ? "wide" : ""}`;
  });
  addEventListener("afterprint", () => { box.className = "table"; show(view); });
  return {show, focus: row => part(`[data-row="${row}"]`)?.focus({preventScroll: true})};
}
