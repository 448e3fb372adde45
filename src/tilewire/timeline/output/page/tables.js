
const ROWS_SHOWN = 200;
const ROWS_UNSCROLLED = 12;
const NAME_LENGTH = 240;

/** Strings become text nodes. Nothing from a trace is ever parsed as HTML. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function abridged(name, length = NAME_LENGTH) {
  return name.length > length ? `${name.slice(0, length)}\u2026` : name;
}

function onActivate(node, action) {
  node.tabIndex = 0;
  // A drag that selects text ends in a click too.
  const hasSelectedText = () => !getSelection().isCollapsed && getSelection().containsNode(node, true);
  node.onclick = () => hasSelectedText() || action();
  node.addEventListener("keydown", (event) => event.key === "Enter" && action());
}

/** A number in a row stands for a kernel's name. Given `wanted`, only rows with such a name are listed. */
function renderTable(table, { names, wanted, onStretch, onName }) {
  const { title, columns, rows, text_columns: textColumns, stretches } = table;
  if (!rows.length) return [];
  const namesIn = (cells) => cells.filter((cell) => typeof cell === "number");
  const isFiltered = wanted && namesIn(rows[0]).length > 0;
  const kept = [...rows.keys()].filter((index) => !isFiltered || namesIn(rows[index]).some((name) => wanted[name]));
  const renderRow = (tag, cells) => element("tr", {}, ...cells.map((cell, index) => {
    const className = index < cells.length - textColumns ? "" : columns[index] === "kind" ? "word" : "text";
    return element(tag, { className }, typeof cell === "number" ? abridged(names[cell]) : cell);
  }));
  const body = kept.slice(0, ROWS_SHOWN).map((index) => {
    const stretch = stretches?.[index];
    const cells = rows[index].map((cell, at) => (stretch && columns[at] === "at" ? formatTick(stretch.start) : cell));
    const row = renderRow("td", cells);
    if (stretch) onActivate(row, () => onStretch(stretch));
    else if (namesIn(cells).length === 1) onActivate(row, () => onName(namesIn(cells)[0]));
    return row;
  });
  const omitted = table.omitted + kept.length - body.length;
  const notes = [
    isFiltered && `${kept.length} of ${rows.length} match the search`,
    stretches && body.length && "click one to see it",
    omitted && `${omitted} more not shown`,
  ].filter(Boolean);
  const heading = element("h3", {}, title, element("small", {}, notes.join("; ")));
  if (!body.length) return [heading];
  const node = element("table", { className: columns.length > 7 ? "wide" : "" },
    element("thead", {}, renderRow("th", columns)), element("tbody", {}, ...body));
  node.style.setProperty("--columns", columns.length - 1);
  return [heading, element("div", { className: body.length > ROWS_UNSCROLLED ? "box long" : "box" }, node)];
}

/** The table that compares the ranks. A heading sorts it, and a row chooses its device. */
class Overview {
  constructor(box, { columns, rows, values, bars }, slowest, onChoose) {
    const longest = Math.max(...bars.map((parts) => parts.reduce((sum, part) => sum + part)), 1);
    this.box = box;
    this.rows = rows.map((cells, index) => {
      const bar = ["compute", "exposed", "idle"].map((kind, part) =>
        element("i", { style: `background: var(--${kind}); width: ${(100 * bars[index][part]) / longest}%` }));
      const row = element("tr", {},
        element("td", { className: "text" }, cells.at(-1), index === slowest ? element("b", {}, " slowest") : ""),
        ...cells.slice(0, -1).map((cell) => element("td", {}, cell)),
        element("td", { className: "bar" }, element("div", {}, ...bar)));
      onActivate(row, () => onChoose(index));
      return row;
    });
    this.body = element("tbody", {}, ...this.rows);
    this.headings = [columns.at(-1), ...columns.slice(0, -1)].map((title, column) => {
      const heading = element("th", { className: column ? "" : "text" }, title);
      onActivate(heading, () => this.sort(heading, (index) => (column ? values[index][column - 1] ?? -1 : -index)));
      return heading;
    });
    const bar = element("th", { className: "bar" }, "compute, exposed, idle");
    box.append(element("table", {}, element("thead", {}, element("tr", {}, ...this.headings, bar)), this.body));
  }

  sort(heading, valueOf) {
    const sign = this.sorted === heading ? -1 : 1;
    this.sorted = sign > 0 ? heading : null;
    const isAscending = (sign < 0) !== (heading === this.headings[0]);
    for (const other of this.headings) other.ariaSort = other !== heading ? null : isAscending ? "ascending" : "descending";
    const order = [...this.rows.keys()].sort((a, b) => sign * (valueOf(b) - valueOf(a)));
    this.body.append(...order.map((index) => this.rows[index]));
    this.box.scrollTop = 0;
  }

  mark(chosen) {
    this.rows.forEach((row, index) => row.classList.toggle("chosen", index === chosen));
    const { offsetTop: top, offsetHeight: height } = this.rows[chosen];
    const { box } = this;
    if (top < box.scrollTop + height || top + height > box.scrollTop + box.clientHeight) box.scrollTop = top - box.clientHeight / 2;
  }
}
