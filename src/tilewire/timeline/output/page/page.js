
const LEGEND = {
  compute: "compute",
  comm: "communication",
  fused: "fused",
  graph: "graph replay",
  copy: "copy",
  wait: "waiting",
  hidden: "hidden communication",
  exposed: "exposed communication",
  concurrent: "kernels overlap",
  idle: "idle",
};
const KERNELS_LISTED = 8;
const CLICK_SLACK = 3; // pixels that a click may move and not be a drag

const byId = (id) => document.getElementById(id);
const hideTooltip = () => (byId("tooltip").hidden = true);

const report = JSON.parse(byId("data").textContent);
const canvas = byId("timeline");
const nameIndex = new NameIndex(report.names, report.shortNames);
const timeline = new Timeline(canvas, byId("scroller"), byId("spacer"), report, (start, end) => {
  const step = (end - start) / 1000;
  byId("range").value = `${formatTick(start, step)} to ${formatTick(end, step)}`;
  hideTooltip();
});
const overview = report.overview && new Overview(byId("ranks"), report.overview, report.slowest.device, (index) => {
  choose(report.devices[index]);
  timeline.reveal(report.devices[index]);
});
let search = null; // which names are wanted, their runs, and the run that is shown

function showSummary() {
  const present = new Set(timeline.rows.flatMap((row) => row.series.map((series) => series.kind)));
  for (const [kind, label] of Object.entries(LEGEND).filter(([kind]) => present.has(kind))) {
    byId("legend").append(element("li", {}, element("i", { style: `background: var(--${kind})` }), label));
  }
  byId("verdicts").append(...[report.comparison, report.slowest].filter(Boolean).map(({ text }) => element("p", {}, text)));
  byId("ranks").hidden = !overview;
  const count = report.warnings.length;
  if (!count) return;
  byId("verdicts").append(element("details", { className: "warning", open: count < 3 },
    element("summary", {}, count === 1 ? "1 warning" : `${count} warnings`),
    ...report.warnings.map((warning) => element("p", {}, warning))));
}

function choose(device) {
  if (timeline.device === device) return;
  timeline.device = device;
  timeline.redraw();
  overview?.mark(report.devices.indexOf(device));
  showFigures();
}

function showFigures() {
  const { device } = timeline;
  const render = (table) => renderTable(table, { names: report.shortNames, wanted: search?.wanted, onStretch: showStretch, onName: showName });
  byId("comparison").replaceChildren(...(report.comparison?.tables.flatMap(render) ?? []));
  byId("figures").replaceChildren(element("h2", {}, device.title), element("p", {}, device.verdict), ...device.tables.flatMap(render));
  byId("job").replaceChildren(...(report.collectives?.rows.length ? [element("h2", {}, "All devices"), ...render(report.collectives)] : []));
}

function showStretch(stretch) {
  timeline.fit(stretch.start, stretch.end);
  timeline.reveal(timeline.device);
  select({ device: timeline.device, ...stretch });
  byId("viewer").scrollIntoView({ block: "nearest" });
}

function showName(name) {
  byId("search").value = report.names[name];
  find({ wanted: report.names.map((_, index) => index === name) });
  step(1);
  byId("viewer").scrollIntoView({ block: "nearest" });
}

/** A span, a mark or a listed stretch, in one shape. `time` is the instant that is pointed at. */
function subjectOf({ row, series, index, time }) {
  const { device } = row;
  const stretches = device.tables.flatMap((table) => table.stretches ?? []);
  if (!series) {
    const gap = stretches.find(({ kind, start, end }) => kind === "idle" && start <= time && time < end);
    return gap && { device, ...gap };
  }
  const [start, end] = [series.starts[index], series.ends[index]];
  const { kind } = series;
  if (series.names) return { device, row, kind, start, end, name: series.names[index], step: series.steps?.[index] };
  const listed = stretches.find((stretch) => stretch.kind === kind && stretch.start === start);
  return { device, row, kind, start, end, ...listed, time: Math.min(Math.max(time, start), end - 0.5) };
}

/** The lines under a subject's name. A mark has no name, so it lists the kernels that run there. */
function describe({ device, row, kind, start, end, name, step, why, time }) {
  const where = (row, step) => row.title + (step == null ? "" : `, iteration ${step}`);
  const place = why ? (kind === "idle" ? ", until this kernel" : "") : name === undefined ? "" : `, ${where(row, step)}`;
  const lines = [LEGEND[kind] + place, `${formatTime(end - start)}, from ${formatTick(start)}`];
  if (why) lines.push(`Cause: ${why}`);
  else if (kind === "exposed") lines.push("Only the largest stretches have a cause; --top 0 gives all of them one.");
  if (name !== undefined) return lines;
  const running = timeline.running(device, time).map(({ row, series, index }) =>
    `${where(row, series.steps?.[index])}: ${abridged(report.shortNames[series.names[index]], 80)}`);
  const more = running.length - KERNELS_LISTED;
  return [...lines, ...running.slice(0, KERNELS_LISTED), ...(more > 0 ? [`and ${more} more`] : [])];
}

/** Marks a subject on the timeline, and keeps its description under it, where it can be copied. */
function select(subject) {
  timeline.selection = subject;
  timeline.redraw();
  byId("selection").hidden = !subject;
  if (!subject) return;
  choose(subject.device);
  byId("selected-name").textContent = report.names[subject.name] ?? "";
  byId("selected-facts").textContent = describe(subject).join("\n");
  byId("copy").textContent = subject.name === undefined ? "Copy" : "Copy name";
}

function copySelection() {
  const source = byId("selected-name").textContent ? byId("selected-name") : byId("selected-facts");
  getSelection().selectAllChildren(source); // where the clipboard is refused, Ctrl+C then works
  navigator.clipboard?.writeText(source.textContent).then(() => (byId("copy").textContent = "Copied"), () => {});
}

function showTooltip(event) {
  const tooltip = byId("tooltip");
  const hit = timeline.hit(event.offsetX, event.offsetY);
  const subject = hit.time === undefined ? null : subjectOf(hit);
  tooltip.hidden = !subject && !(hit.row && event.offsetX < GUTTER);
  if (tooltip.hidden) return;
  const lines = subject ? describe(subject) : [hit.row.title];
  const name = report.shortNames[subject?.name];
  if (name) lines.unshift(abridged(name));
  if (name?.length > NAME_LENGTH) lines.push("Click for the whole name.");
  tooltip.textContent = lines.join("\n");
  tooltip.style.left = "0"; // measured where the window's edge does not squeeze it
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 24))}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 8)}px`;
}

function find(found) {
  const runs = timeline.highlight(found?.wanted);
  search = found && { ...found, runs, at: null };
  showCount();
  showFigures();
}

/** To the next or previous run that matches: through one device's in order of time, then the next device's. */
function step(by) {
  if (!search?.runs.length) return;
  const { runs } = search;
  const own = runs.findIndex(({ row }) => row.device === timeline.device);
  search.at = ((search.at === null ? Math.max(own, 0) + Math.min(by, 0) : search.at + by) + runs.length) % runs.length;
  const subject = subjectOf(runs[search.at]);
  timeline.fit(subject.start, subject.end, 2);
  timeline.reveal(subject.device, subject.row);
  select(subject);
  showCount();
}

function showCount() {
  const count = search?.runs.length ?? 0;
  const position = search?.at == null ? "" : `${(search.at + 1).toLocaleString("en")} of `;
  const matches = `${position}${count.toLocaleString("en")} ${count === 1 ? "match" : "matches"}`;
  byId("matches").value = !search ? "" : !count ? "No match" : matches + (search.bare ? ` of ${search.bare}` : "");
  byId("previous").disabled = byId("next").disabled = !count;
}

function listenToPointer() {
  let [pressed, dragged] = [null, null];
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pressed = dragged = event;
  };
  canvas.onpointerup = canvas.onpointercancel = () => (dragged = null);
  canvas.onpointerleave = hideTooltip;
  canvas.onpointermove = (event) => {
    if (!dragged) return showTooltip(event);
    byId("scroller").scrollTop += dragged.clientY - event.clientY;
    timeline.pan(dragged.clientX - event.clientX);
    dragged = event;
  };
  canvas.onclick = (event) => {
    if (Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY) > CLICK_SLACK) return;
    const hit = timeline.hit(pressed.offsetX, pressed.offsetY);
    select(hit.time === undefined ? null : subjectOf(hit));
    if (hit.row) choose(hit.row.device);
  };
  canvas.ondblclick = () => timeline.selection && timeline.fit(timeline.selection.start, timeline.selection.end);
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
  const keys = {
    w: zoomIn, "+": zoomIn, s: zoomOut, "-": zoomOut, a: left, arrowleft: left, d: right, arrowright: right,
    0: showAll, escape: () => select(null),
  };
  addEventListener("keydown", (event) => {
    if (event.target !== byId("search") && !event.ctrlKey && !event.metaKey) keys[event.key.toLowerCase()]?.();
  });
  const clicks = { "zoom-in": zoomIn, "zoom-out": zoomOut, reset: showAll, copy: copySelection, previous: () => step(-1), next: () => step(1) };
  for (const [id, action] of Object.entries(clicks)) byId(id).onclick = action;
  byId("search").oninput = (event) => find(nameIndex.find(event.target.value));
  byId("search").addEventListener("keydown", (event) => event.key === "Enter" && step(event.shiftKey ? -1 : 1));
  const redraw = () => timeline.redraw();
  byId("scroller").onscroll = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
  addEventListener("scroll", hideTooltip, { capture: true });
  addEventListener("resize", redraw);
  new ResizeObserver(redraw).observe(canvas);
}

showSummary();
choose(report.devices[report.slowest?.device] ?? report.devices[0]);
timeline.reveal(timeline.device);
listenToPointer();
listenToControls();
