"use strict";

function formatTime(ns, decimals = 3) {
  const [scale, unit] = unitFor(ns);
  return `${Number((ns / scale).toFixed(decimals))} ${unit}`;
}

function unitFor(ns) {
  return [[1e9, "s"], [1e6, "ms"], [1e3, "\u00b5s"]].find(([scale]) => Math.abs(ns) >= scale) ?? [1, "ns"];
}

/** A time with just enough decimals to tell it from one that is `step` away. */
function formatTick(ns, step = 1) {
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
