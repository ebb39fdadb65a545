// Elements from a tag, attributes and children. Text reaches the page through `append`, which never
// reads it as markup, so a name that holds HTML stays text.
const fill = (node, attributes, children) => {
  for (const [name, value] of Object.entries(attributes))
    if (typeof value === "function") node[name] = value;
    else node.setAttribute(name, value);
  node.append(...children);
  return node;
};
export const dom = globalThis.document;
export const html = (tag, attributes = {}, ...children) =>
  fill(dom.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(dom.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// A command is {keys, text, run}, and `keys` are lower-case values of `event.key`. Digits go by
// their place on the keyboard, since some layouts need Shift for them. Only a command that
// `repeats` runs again while its key is held.
export function obey(commands, event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return false;
  const pressed = [event.key.toLowerCase(), event.code.match(/^Digit(\d)$/)?.[1]];
  const command = pressed.map(key => commands.find(one => one.keys.includes(key))).find(Boolean);
  if (!command) return false;
  event.preventDefault();
  event.stopPropagation();
  if (command.repeats || !event.repeat) command.run(event);
  return true;
}
const KEY_NAMES = {arrowleft: "←", arrowright: "→", arrowup: "↑", arrowdown: "↓", " ": "Space"};
export const keyName = key =>
  html("kbd", {}, KEY_NAMES[key] ?? key[0].toUpperCase() + key.slice(1));
export const keyList = commands => html("p", {class: "mf-keys"},
  ...commands.map(({keys, text}) => html("span", {}, keyName(keys[0]), " ", text)));
