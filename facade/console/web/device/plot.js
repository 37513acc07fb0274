// One reading over time.

import { html } from "../html.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";
import uPlot from "../vendor/uplot.js";

const HEIGHT_PX = 170;
const MIN_SPAN_S = 60;
/** So few make no line that can be seen, and are drawn as dots. */
const FEW_POINTS = 5;
/** A finger never leaves a plot as a mouse does, so the point that it tapped is let go after this. */
const TAP_MS = 3000;

const colour = (/** @type {string} */ name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);

/** @type {(width: number, onPoint: (index: number | null) => void) => uPlot.Options} */
function options(width, onPoint) {
  const axis = { stroke: colour("--muted"), font: "11px system-ui", ticks: { show: false }, grid: { stroke: colour("--line"), width: 1 } };
  /** @type {(format: (split: number) => string) => uPlot.Axis.Values} */
  const each = (format) => (_, splits) => splits.map(format);
  return {
    width,
    height: HEIGHT_PX,
    padding: [8, 26, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false } },
    hooks: { setCursor: [(plot) => onPoint(plot.cursor.idx ?? null)] },
    scales: {
      x: { range: ({ data: [times] }) => {
        const last = times[times.length - 1];
        return [Math.min(times[0], last - MIN_SPAN_S), last];
      } },
    },
    axes: [
      { ...axis, size: 24, space: 80, values: each((time) => new Date(time * 1000).toLocaleTimeString("sv")) },
      { ...axis, size: 52, space: 28, values: each((value) => (Math.abs(value) >= 1e6 ? value.toExponential(1) : String(value))) },
    ],
    series: [{}, { stroke: colour("--accent"), width: 2, points: { show: ({ data: [times] }) => times.length < FEW_POINTS, size: 5, fill: colour("--accent") }, paths: uPlot.paths.stepped?.({ align: 1 }) }],
  };
}

/**
 * A null value is a gap in the line.
 * @param {{label: string, times: number[], values: (number | null)[], onPoint: (index: number | null) => void}} props
 */
export function Plot({ label, times, values, onPoint }) {
  const [place, plot] = [useRef(/** @type {HTMLElement | null} */ (null)), useRef(/** @type {uPlot | null} */ (null))];
  useLayoutEffect(() => {
    const element = /** @type {HTMLElement} */ (place.current);
    const made = (plot.current = new uPlot(options(element.clientWidth, onPoint), [times, values], element));
    const sizes = new ResizeObserver(() => made.setSize({ width: element.clientWidth, height: HEIGHT_PX }));
    sizes.observe(element);
    let letGo = 0;
    element.addEventListener("pointerup", ({ pointerType }) => {
      clearTimeout(letGo);
      if (pointerType !== "mouse") letGo = setTimeout(() => made.setCursor({ left: -1, top: -1 }), TAP_MS);
    });
    return () => {
      clearTimeout(letGo);
      sizes.disconnect();
      made.destroy();
    };
  }, []);
  useLayoutEffect(() => plot.current?.setData([times, values]), [times.at(-1)]);
  return html`<div class="plot" role="img" aria-label=${label} ref=${place} />`;
}
