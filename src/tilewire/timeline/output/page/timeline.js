
const GUTTER = 160; // pixels for row titles
const AXIS = 24;
const HEADING = 24;
const MIN_VIEW_NS = 10;
const POINTER_SLACK = 3; // pixels
const FAINTEST = 0.08; // so that a lone short kernel still shows
const FADED = 0.2;
const FONT = "11px system-ui, sans-serif";

/** Spans of one kind on one row. They never overlap, so their ends are sorted as well as their starts. */
function unpackSeries({ gaps, lengths, ...rest }) {
  let time = 0;
  const starts = Float64Array.from(gaps, (gap) => (time += gap));
  const timeBefore = new Float64Array(starts.length + 1);
  lengths.forEach((length, index) => (timeBefore[index + 1] = timeBefore[index] + length));
  return { ...rest, starts, ends: starts.map((start, index) => start + lengths[index]), timeBefore };
}

/** Of some series, the span nearest to a time, if one is within `slack` of it. */
function nearest(everySeries, time, slack) {
  let best = null;
  for (const series of everySeries) {
    const next = lowerBound(series.ends, time);
    for (const index of [next, next - 1]) {
      const distance = Math.max(series.starts[index] - time, time - series.ends[index], 0);
      if (distance <= slack && !(best?.distance <= distance)) best = { series, index, distance };
    }
  }
  return best;
}

/** Draws only the rows in view, a pixel at a time: a frame's cost follows the screen and not the trace. */
class Timeline {
  constructor(canvas, scroller, spacer, { devices, shortNames }, onView) {
    Object.assign(this, { canvas, scroller, spacer, onView, devices, names: shortNames, context: canvas.getContext("2d") });
    this.strips = document.createElement("canvas").getContext("2d");
    this.device = this.selection = null;
    this.rows = [];
    this.height = AXIS;
    const rowCount = devices.reduce((count, device) => count + device.rows.length, 0);
    const spanHeight = rowCount > 60 ? 14 : 22;
    for (const device of devices) {
      this.addRow({ device, title: device.title, series: [], isHeading: true }, HEADING);
      for (const row of device.rows) {
        const series = row.series.map(unpackSeries);
        const height = series[0].names ? spanHeight : 14;
        this.addRow({ device, title: row.title, series, highlights: null }, height);
      }
    }
    this.bottoms = this.rows.map((row) => row.top + row.height);
    const filled = this.rows.flatMap((row) => row.series).filter((series) => series.starts.length);
    this.first = filled.reduce((time, series) => Math.min(time, series.starts[0]), Infinity);
    this.last = filled.reduce((time, series) => Math.max(time, series.ends.at(-1)), this.first + MIN_VIEW_NS);
    this.resize();
    this.showAll();
  }

  rowsOf(device) {
    return this.rows.filter((row) => row.device === device);
  }

  addRow(row, height) {
    this.rows.push({ ...row, top: this.height, height });
    this.height += height;
  }

  get pixelsPerNs() {
    return Math.max(1, this.canvas.clientWidth - GUTTER) / (this.end - this.start);
  }

  timeAt(x) {
    return this.start + (x - GUTTER) / this.pixelsPerNs;
  }

  show(start, end) {
    const length = Math.min(Math.max(end - start, MIN_VIEW_NS), this.last - this.first);
    this.start = Math.min(Math.max((start + end - length) / 2, this.first), this.last - length);
    this.end = this.start + length;
    this.onView(this.start, this.end);
    this.redraw();
  }

  showAll() {
    this.show(this.first, this.last);
  }

  fit(start, end, share = 1 / 4) {
    const margin = (end - start) * share;
    this.show(start - margin, end + margin);
  }

  zoom(factor, around = (this.start + this.end) / 2) {
    const bounded = Math.max(factor, MIN_VIEW_NS / (this.end - this.start));
    this.show(around - (around - this.start) * bounded, around + (this.end - around) * bounded);
  }

  pan(pixels) {
    const shift = pixels / this.pixelsPerNs;
    this.show(this.start + shift, this.end + shift);
  }

  /** Scrolls to a device's first row, or further if that leaves `row` out of view. */
  reveal(device, row) {
    const top = this.rowsOf(device)[0].top - AXIS;
    this.scroller.scrollTop = Math.max(top, row ? row.top + 2 * row.height - this.scroller.clientHeight : 0);
  }

  /** Fades every kernel but those of the wanted names, and returns their runs by device and time. */
  highlight(wanted) {
    this.wanted = wanted;
    const runs = [];
    const order = new Map(this.devices.map((device, index) => [device, index]));
    for (const row of this.rows.filter((row) => row.series[0]?.names)) {
      row.highlights = wanted && row.series.map((series) => {
        const indices = [...series.names.keys()].filter((index) => wanted[series.names[index]]);
        for (const index of indices) runs.push({ row, series, index, start: series.starts[index], device: order.get(row.device) });
        const [starts, ends] = [series.starts, series.ends].map((times) => indices.map((index) => times[index]));
        return { whole: series, indices, starts, ends };
      });
    }
    this.redraw();
    return runs.sort((a, b) => a.device - b.device || a.start - b.start);
  }

  /** The row under a point of the canvas, the time there, and the nearest span. A lit span comes first. */
  hit(x, y) {
    const row = y > AXIS && this.rows[lowerBound(this.bottoms, y + this.scroller.scrollTop)];
    if (!row || row.isHeading || x < GUTTER) return { row };
    const [time, slack] = [this.timeAt(x), POINTER_SLACK / this.pixelsPerNs];
    const lit = nearest(row.highlights ?? [], time, slack);
    const found = lit ? { series: lit.series.whole, index: lit.series.indices[lit.index] } : nearest(row.series, time, slack);
    return { row, time, ...found };
  }

  /** The kernels that run on a device at a time. */
  running(device, time) {
    const isKernel = ({ kind, names }) => names && kind !== "copy" && kind !== "wait";
    return this.rowsOf(device).flatMap((row) => {
      const found = nearest(row.series.filter(isKernel), time, 0);
      return found ? [{ row, ...found }] : [];
    });
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.draw();
    });
  }

  draw() {
    const { context, canvas } = this;
    const [width, height] = this.resize();
    const style = getComputedStyle(canvas);
    const colours = {};
    this.colour = (name) => (colours[name] ??= style.getPropertyValue(`--${name}`));
    context.clearRect(0, 0, width, height);
    context.font = FONT;
    context.textBaseline = "middle";
    const ticks = this.ticks();
    context.fillStyle = this.colour("band");
    for (const { x } of ticks) context.fillRect(x, AXIS, 1, height);
    const scroll = this.scroller.scrollTop;
    const rows = this.rows.slice(lowerBound(this.bottoms, scroll + AXIS), lowerBound(this.bottoms, scroll + height) + 1);
    const labels = this.shade(rows, width);
    rows.forEach((row, line) => this.drawRow(row, line, labels[line], row.top - scroll, width));
    if (this.selection) this.drawSelection(scroll, width);
    this.drawAxis(ticks, width);
  }

  resize() {
    const { canvas, context } = this;
    const height = Math.min(this.height + 4, Math.floor(innerHeight * (this.devices.length > 1 ? 0.45 : 0.6)));
    this.scroller.style.height = canvas.style.height = `${height}px`;
    this.spacer.style.height = `${this.height + 4 - height}px`;
    const width = canvas.clientWidth;
    const [columns, lines] = [width, height].map((size) => Math.round(size * devicePixelRatio));
    if (canvas.width !== columns || canvas.height !== lines) Object.assign(canvas, { width: columns, height: lines });
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    return [width, height];
  }

  ticks() {
    const scale = this.pixelsPerNs;
    const least = Math.max(1, 110 / scale);
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least);
    const first = Math.ceil(this.start / step);
    return Array.from({ length: Math.floor(this.end / step) - first + 1 }, (_, index) => {
      const time = (first + index) * step;
      return { x: Math.round(GUTTER + (time - this.start) * scale), label: formatTick(time, step) };
    });
  }

  drawAxis(ticks, width) {
    const { context } = this;
    context.fillStyle = this.colour("page");
    context.fillRect(0, 0, width, AXIS);
    context.fillStyle = this.colour("faint");
    for (const { x, label } of ticks) {
      context.fillRect(x, 6, 1, AXIS - 6);
      context.fillText(label, x + 4, AXIS / 2);
    }
  }

  /** Paints a line of `strips` for each row, each pixel as opaque as it is full. Returns each row's wide spans. */
  shade(rows, width) {
    const columns = Math.max(1, Math.round((width - GUTTER) * devicePixelRatio));
    const image = new ImageData(columns, Math.max(1, rows.length));
    const labels = rows.map((row, line) => {
      const sums = new Float32Array(4 * columns);
      const wide = row.series.flatMap((series) => this.fill(series, sums));
      const pixels = image.data.subarray(4 * columns * line);
      for (let at = 0; at < sums.length; at += 4) {
        const full = sums[at + 3];
        if (!full) continue;
        for (let channel = at; channel < at + 3; channel++) pixels[channel] = sums[channel] / full;
        pixels[at + 3] = 255 * Math.max(full, FAINTEST);
      }
      return wide;
    });
    const { canvas } = this.strips;
    if (canvas.width !== columns || canvas.height < image.height) Object.assign(canvas, { width: columns, height: image.height });
    this.strips.putImageData(image, 0, 0);
    return labels;
  }

  /** Adds to each pixel the share of it that a series covers, and that share of the series' colour. */
  fill(series, sums) {
    const { starts, ends, timeBefore, names } = series;
    const colour = this.colour(series.kind).match(/\w\w/g).map((hex) => parseInt(hex, 16));
    const columns = sums.length / 4;
    const pixel = (this.end - this.start) / columns;
    const wide = [];
    let [index, before] = [0, 0];
    for (let column = -1; column < columns; column++) {
      const time = this.start + (column + 1) * pixel;
      if (ends[index] < time) index = lowerBound(ends, time, index);
      const covered = timeBefore[index] + (starts[index] < time ? time - starts[index] : 0);
      const share = column < 0 ? 0 : (covered - before) / pixel;
      before = covered;
      if (share <= 0) continue;
      for (let channel = 0; channel < 3; channel++) sums[4 * column + channel] += share * colour[channel];
      sums[4 * column + 3] += share;
      const isWide = names && starts[index] < time && (ends[index] - starts[index]) / pixel > 8 * devicePixelRatio;
      if (isWide && wide.at(-1)?.index !== index) wide.push({ series, index });
    }
    return wide;
  }

  /** Where a span's edges are on the canvas, kept within the view. */
  edges(start, end) {
    const scale = this.pixelsPerNs;
    return [start, end].map((time) => GUTTER + (Math.min(Math.max(time, this.start), this.end) - this.start) * scale);
  }

  drawRow(row, line, wide, top, width) {
    const { context } = this;
    const middle = top + row.height / 2;
    if (row.isHeading) {
      context.fillStyle = this.colour(row.device === this.device && this.devices.length > 1 ? "chosen" : "band");
      context.fillRect(0, top + 2, width, row.height - 4);
      context.fillStyle = this.colour("ink");
      context.font = `600 ${FONT}`;
      this.drawText(row.title, 8, middle, width - 16);
      context.font = FONT;
      return;
    }
    context.fillStyle = this.colour("faint");
    this.drawText(row.title, 8, middle, GUTTER - 14);
    context.globalAlpha = row.highlights ? FADED : 1;
    context.imageSmoothingEnabled = false;
    context.drawImage(this.strips.canvas, 0, line, this.strips.canvas.width, 1, GUTTER, top + 1, width - GUTTER, row.height - 2);
    context.globalAlpha = 1;
    for (const { series, index } of wide) {
      const [left] = this.edges(series.starts[index], series.ends[index]);
      if (left > GUTTER) context.clearRect(Math.floor(left), top + 1, 1, row.height - 2); // a seam between neighbours
    }
    for (const lit of row.highlights ?? []) this.drawHighlights(lit, row, top, width);
    for (const { series, index } of wide) {
      const [left, right] = this.edges(series.starts[index], series.ends[index]);
      if (right - left <= 36 || row.height <= 14) continue;
      const isFaded = row.highlights && !this.wanted[series.names[index]];
      context.fillStyle = isFaded ? this.colour("faint") : "#10141a";
      this.drawText(this.names[series.names[index]], left + 4, middle, right - left - 8);
    }
  }

  /** A match is drawn in full and two pixels wide, however short it is. */
  drawHighlights({ whole, starts, ends }, row, top, width) {
    this.context.fillStyle = this.colour(whole.kind);
    let index = lowerBound(ends, this.start);
    while (starts[index] <= this.end) {
      const [from, to] = this.edges(starts[index], ends[index]);
      const left = Math.min(Math.floor(from), width - 2);
      const right = Math.max(left + 2, Math.round(to));
      this.context.fillRect(left, top + 1, right - left, row.height - 2);
      index = lowerBound(ends, this.timeAt(right), index + 1);
    }
  }

  /** A kernel gets a frame; a stretch or a mark gets one across all the rows of its device. */
  drawSelection(scroll, width) {
    const { context } = this;
    const { device, row, start, end } = this.selection;
    if (end < this.start || start > this.end) return;
    const rows = row?.series[0].names ? [row] : this.rowsOf(device).slice(1);
    if (!rows.length) return;
    const [left, right] = this.edges(start, end);
    const [top, bottom] = [rows[0].top, rows.at(-1).top + rows.at(-1).height];
    context.strokeStyle = this.colour("ink");
    context.lineWidth = 2;
    context.strokeRect(Math.round(left), top - scroll, Math.max(Math.round(Math.min(right, width - 1) - left), 2), bottom - top);
  }

  drawText(text, x, y, room) {
    const fitting = Math.floor(room / 6);
    this.context.fillText(text.length > fitting ? `${text.slice(0, fitting - 1)}\u2026` : text, x, y, room);
  }
}
