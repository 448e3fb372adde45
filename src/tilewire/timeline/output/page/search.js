
/** Profilers and terminals differ in these parts of a name, and a copy often has its ends damaged. */
function comparable(name) {
  return name.toLowerCase()
    .replace(/^[\s"'`]+|[\s"'`]+$/g, "")
    .replace(/(?:\.\.\.|\u2026|\[clone \.kd\]|\.kd)$/, "")
    .replace(/^void\s+|\(anonymous namespace\)::|<unnamed>::|[\s\u200b]+/g, "");
}

/** Without namespaces, template arguments or parameters. */
function functionName(name) {
  return name.split(/[<(]/)[0].split("::").at(-1);
}

/** Which kernel names a query matches. */
class NameIndex {
  constructor(names, shortNames) {
    this.spellings = names.map((name, index) => [comparable(name), comparable(shortNames[index])]);
  }

  /** Null for an empty query. If no name holds the whole query, its function's name alone is tried. */
  find(text) {
    const query = comparable(text);
    if (!query) return null;
    const wanted = this.spellings.map((spellings) => spellings.some((name) => name.includes(query)));
    const bare = functionName(query);
    if (wanted.includes(true) || !bare || bare === query) return { wanted };
    const isMangled = (name) => name.startsWith("_z") && name.includes(bare.length + bare);
    return { wanted: this.spellings.map(([name]) => functionName(name) === bare || isMangled(name)), bare };
  }
}
