"use strict";

const GUTTER = 160; // pixels for row titles
const AXIS = 24;
const HEADING = 24;
const MIN_VIEW_NS = 10;
const FONT = "11px system-ui, sans-serif";

function formatTime(ns, decimals = 3) {
  const [scale, unit] = unitFor(ns);
  return `${Number((ns / scale).toFixed(decimals))} ${unit}`;
}

function unitFor(ns) {
  return [[1e9, "s"], [1e6, "ms"], [1e3, "\u00b5s"]].find(([scale]) => Math.abs(ns) >= scale) ?? [1, "ns"];
}

/** A time with just enough decimals to tell it from one that is `step` away. */
function formatTick(ns, step) {
  return formatTime(ns, Math.max(0, Math.ceil(Math.log10(unitFor(ns)[0] / step))));
}

/** The first index, from `low` on, whose value is at least `value`. */
function lowerBound(sorted, value, low = 0) {
  let high = sorted.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Spans of one kind on one row. They never overlap, so their ends are sorted as well as their starts. */
function unpackSeries({ gaps, lengths, ...rest }) {
  let time = 0;
  const starts = Float64Array.from(gaps, (gap) => (time += gap));
  return { ...rest, starts, ends: starts.map((start, index) => start + lengths[index]) };
}

/** Draws only the rows in view, and at most one span for each pixel: a frame's cost follows the screen. */
class Timeline {
  constructor(canvas, scroller, spacer, devices, onView) {
    Object.assign(this, { canvas, scroller, spacer, onView, context: canvas.getContext("2d") });
    this.rows = [];
    this.height = AXIS;
    const rowCount = devices.reduce((count, device) => count + device.rows.length, 0);
    const spanHeight = rowCount > 60 ? 12 : 22;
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
    this.showAll();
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

  fit(start, end) {
    const margin = (end - start) / 4;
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

  scrollTo(device) {
    this.scroller.scrollTop = this.rows.find((row) => row.device === device).top - AXIS;
  }

  /** Fade every kernel whose name lacks `text`. The matches get series of their own, so none is passed over. */
  highlight(text) {
    const matches = new Map();
    for (const row of this.rows.filter((row) => row.series[0]?.names)) {
      if (!matches.has(row.device)) {
        matches.set(row.device, row.device.names.map((name) => name.toLowerCase().includes(text.toLowerCase())));
      }
      const wanted = matches.get(row.device);
      row.highlights = !text ? null : row.series.map(({ kind, names, starts, ends }) => {
        const keep = (_, index) => wanted[names[index]];
        return { kind, names: names.filter(keep), starts: starts.filter(keep), ends: ends.filter(keep) };
      });
    }
    this.redraw();
  }

  /** The row under a point of the canvas, and the span there or within two pixels of it. */
  hit(x, y) {
    const row = y > AXIS && this.rows[lowerBound(this.bottoms, y + this.scroller.scrollTop)];
    if (!row || x < GUTTER) return { row };
    const time = this.timeAt(x);
    for (const slack of [0, 2 / this.pixelsPerNs]) {
      for (const series of row.series) {
        const index = lowerBound(series.ends, time - slack);
        if (series.starts[index] <= time + slack) return { row, series, index };
      }
    }
    return { row };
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
    for (let index = lowerBound(this.bottoms, scroll + AXIS); index < this.rows.length; index++) {
      const row = this.rows[index];
      if (row.top - scroll > height) break;
      this.drawRow(row, row.top - scroll, width);
    }
    this.drawAxis(ticks, width);
  }

  resize() {
    const { canvas, context } = this;
    const height = Math.min(this.height + 4, Math.floor(innerHeight * 0.72));
    canvas.style.height = `${height}px`;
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

  drawRow(row, top, width) {
    const { context } = this;
    const middle = top + row.height / 2;
    if (row.isHeading) {
      context.fillStyle = this.colour("band");
      context.fillRect(0, top + 2, width, row.height - 4);
      context.fillStyle = this.colour("ink");
      context.font = `600 ${FONT}`;
      this.drawText(row.title, 8, middle, width - 16);
      context.font = FONT;
      return;
    }
    context.fillStyle = this.colour("faint");
    this.drawText(row.title, 8, middle, GUTTER - 14);
    context.globalAlpha = row.highlights ? 0.2 : 1;
    for (const series of row.series) this.drawSeries(series, row, top, width);
    context.globalAlpha = 1;
    for (const series of row.highlights ?? []) this.drawSeries(series, row, top, width);
  }

  drawSeries({ kind, names, starts, ends }, row, top, width) {
    const { context } = this;
    const scale = this.pixelsPerNs;
    const labels = [];
    let [runLeft, runRight] = [0, 0]; // spans that touch on screen are filled as one
    const fillRun = () => context.fillRect(runLeft, top + 1, runRight - runLeft, row.height - 2);
    context.fillStyle = this.colour(kind);
    let index = lowerBound(ends, this.start);
    while (starts[index] <= this.end) {
      const left = Math.min(width - 1, Math.max(GUTTER, Math.floor(GUTTER + (starts[index] - this.start) * scale)));
      const right = Math.max(left + 1, Math.min(width, Math.floor(GUTTER + (ends[index] - this.start) * scale)));
      if (left > runRight) {
        fillRun();
        runLeft = left;
      }
      runRight = names && right - left > 4 ? right - 1 : right; // a seam between neighbours
      if (names && right - left > 36 && row.height > 14) labels.push([names[index], left, right]);
      index = lowerBound(ends, this.start + (right - GUTTER) / scale, index + 1);
    }
    fillRun();
    context.fillStyle = "#10141a";
    for (const [name, left, right] of labels) {
      this.drawText(row.device.names[name], left + 4, top + row.height / 2, right - left - 8);
    }
  }

  drawText(text, x, y, room) {
    const fitting = Math.floor(room / 6);
    this.context.fillText(text.length > fitting ? `${text.slice(0, fitting - 1)}\u2026` : text, x, y, room);
  }
}
