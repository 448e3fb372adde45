
const LEGEND = {
  compute: "compute",
  comm: "communication",
  fused: "fused",
  copy: "copy",
  wait: "waiting",
  hidden: "hidden communication",
  exposed: "exposed communication",
  concurrent: "kernels overlap",
};

const byId = (id) => document.getElementById(id);

/** Strings become text nodes. Nothing from a trace is ever parsed as HTML. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const report = JSON.parse(byId("data").textContent);
const canvas = byId("timeline");
const timeline = new Timeline(canvas, byId("scroller"), byId("spacer"), report.devices, (start, end) => {
  const step = (end - start) / 1000;
  byId("range").value = `${formatTick(start, step)} to ${formatTick(end, step)}`;
});

function showLegend() {
  const present = new Set(timeline.rows.flatMap((row) => row.series.map((series) => series.kind)));
  for (const [kind, label] of Object.entries(LEGEND).filter(([kind]) => present.has(kind))) {
    byId("legend").append(element("li", {}, element("i", { style: `background: var(--${kind})` }), label));
  }
}

function showFigures() {
  const figures = byId("figures");
  for (const warning of report.warnings) figures.append(element("p", { className: "warning" }, warning));
  if (report.slowest) figures.append(element("p", {}, report.slowest));
  for (const device of report.devices) {
    const details = element("details", {}, element("summary", {}, element("b", {}, device.title), device.verdict));
    // Filled when first opened: a job can have hundreds of ranks.
    const fill = () => details.append(...device.tables.flatMap((table) => renderTable(table, device)));
    details.addEventListener("toggle", fill, { once: true });
    details.open = device === report.devices[0];
    figures.append(details);
  }
}

function renderTable({ title, columns, rows, text_columns: textColumns, omitted, ranges }, device) {
  const renderRow = (tag, cells) => element("tr", {}, ...cells.map((cell, index) => {
    const isText = index >= cells.length - textColumns;
    return element(tag, isText ? { className: "text", title: cell } : {}, cell);
  }));
  const table = element("table", {}, renderRow("th", columns));
  rows.forEach((cells, index) => {
    const row = table.appendChild(renderRow("td", cells));
    if (!ranges) return;
    row.tabIndex = 0;
    row.onkeydown = (event) => event.key === "Enter" && row.click();
    row.onclick = () => {
      timeline.fit(...ranges[index]);
      timeline.scrollTo(device);
      scrollTo(0, 0);
    };
  });
  const caption = title + (ranges ? " (click one to see it)" : "") + (omitted ? ` (${omitted} more not shown)` : "");
  return [element("h3", {}, caption), table];
}

function showTooltip(event) {
  const tooltip = byId("tooltip");
  const { row, series, index } = timeline.hit(event.offsetX, event.offsetY);
  tooltip.hidden = !series && !(row && event.offsetX < GUTTER);
  if (tooltip.hidden) return;
  const lines = [row.title];
  if (series) {
    const [start, end] = [series.starts[index], series.ends[index]];
    const step = series.steps?.[index] ?? null;
    lines[0] = `${LEGEND[series.kind]}${series.names ? `, ${row.title}` : ""}${step === null ? "" : `, iteration ${step}`}`;
    lines.push(`${formatTime(end - start)}, from ${formatTick(start, 1)}`);
    if (series.names) lines.unshift(row.device.names[series.names[index]].slice(0, 600));
  }
  tooltip.textContent = lines.join("\n");
  tooltip.style.left = "0"; // measured where the window's edge does not squeeze it
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 24))}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 8)}px`;
}

function listenToPointer() {
  let dragged = null;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    dragged = event;
  };
  canvas.onpointerup = canvas.onpointercancel = () => (dragged = null);
  canvas.onpointerleave = () => (byId("tooltip").hidden = true);
  canvas.onpointermove = (event) => {
    if (!dragged) return showTooltip(event);
    byId("tooltip").hidden = true;
    byId("scroller").scrollTop += dragged.clientY - event.clientY;
    timeline.pan(dragged.clientX - event.clientX);
    dragged = event;
  };
  canvas.ondblclick = (event) => {
    const { series, index } = timeline.hit(event.offsetX, event.offsetY);
    if (series) timeline.fit(series.starts[index], series.ends[index]);
  };
  canvas.addEventListener("wheel", (event) => {
    if (event.offsetX < GUTTER) return; // over the titles, the wheel scrolls
    event.preventDefault();
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) timeline.pan(event.deltaX);
    else timeline.zoom(Math.exp(event.deltaY / 300), timeline.timeAt(event.offsetX));
    showTooltip(event);
  }, { passive: false });
}

function listenToControls() {
  const [zoomIn, zoomOut] = [0.5, 2].map((factor) => () => timeline.zoom(factor));
  const [left, right] = [-120, 120].map((pixels) => () => timeline.pan(pixels));
  const showAll = () => timeline.showAll();
  const keys = { w: zoomIn, "+": zoomIn, s: zoomOut, "-": zoomOut, a: left, arrowleft: left, d: right, arrowright: right, 0: showAll };
  addEventListener("keydown", (event) => {
    if (event.target !== byId("search") && !event.ctrlKey && !event.metaKey) keys[event.key.toLowerCase()]?.();
  });
  byId("zoom-in").onclick = zoomIn;
  byId("zoom-out").onclick = zoomOut;
  byId("reset").onclick = showAll;
  byId("search").oninput = (event) => timeline.highlight(event.target.value);
  const redraw = () => timeline.redraw();
  byId("scroller").onscroll = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
  addEventListener("resize", redraw);
  new ResizeObserver(redraw).observe(canvas);
}

showLegend();
showFigures();
listenToPointer();
listenToControls();
