// Which rows a filter's text means. A term stands for whole cells if it is one anywhere in the
// table, so `treated` is not `non-treated`. Otherwise it stands for whole words, so `cage1` is not
// `cage10`. Only the last term, which may be half typed, can be the start of a word.
const plain = text => text.normalize("NFC").toLowerCase().replace(/<->/g, "↔").replace(/->/g, "→")
  .replace(/\s*([→↔])\s*/g, "$1").replace(/\s+/g, " ");

// Chinese and Japanese are written without spaces, so a word may end at any of their characters.
const LETTERS = /^(?:(?![\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}])[\p{L}\p{N}]){2}$/u;
const isEdge = (text, at) => !at || !LETTERS.test(text.slice(at - 1, at + 1));
function holds(text, term, whole) {
  for (let at = text.indexOf(term); at >= 0; at = text.indexOf(term, at + 1))
    if (isEdge(text, at) && (!whole || isEdge(text, at + term.length))) return true;
  return false;
}
const WAYS = [
  (text, term) => text === term,
  (text, term) => holds(text, term, true),
  (text, term) => holds(text, term, false),
];

// Given `columns` of {texts, codes}, makes a function from a filter's text to a test of a row.
export function matcher(columns) {
  const bothWays = text => [text, text.split("↔").reverse().join("↔")];
  const cells = columns.map(column => column.texts.map(text => bothWays(plain(text).trim())));
  function find(term, unfinished) {
    for (const way of WAYS.slice(0, unfinished ? 3 : 2)) {
      const hits = cells.map(texts => texts.map(forms => forms.some(text => way(text, term))));
      if (hits.some(hit => hit.includes(true)))
        return row => columns.some((column, k) => hits[k][column.codes[row]]);
    }
  }
  // The longest run of words that some cell holds is one term, and a row must hold every term.
  return typed => {
    const text = plain(typed), words = text.split(" ").filter(Boolean), tests = [];
    while (words.length) {
      let test, count = words.length + 1;
      while (!test && --count)
        test = find(words.slice(0, count).join(" "), count === words.length && !text.endsWith(" "));
      if (!test) return () => false;
      tests.push(test);
      words.splice(0, count);
    }
    return row => tests.every(test => test(row));
  };
}
