// The plot of a history and of a run: series, with limits, events and shaded times over them.

import { html } from "./html.js";
import { rounded } from "./text.js";
import { useLayoutEffect, useRef } from "./vendor/hooks.js";
import uPlot from "./vendor/uplot.js";

const FONT_PX = 11;
const COLOURS = 6;
const DAY_S = 86_400;
/** A shorter drag is a click. */
const MIN_DRAG_PX = 8;

/**
 * @typedef {object} Trace
 * @property {"line" | "steps" | "dots" | "joined dots" | "hollow dots" | "low" | "high"} style
 *   The area between a `low` and the `high` after it is shaded.
 * @property {number} colour
 *
 * @typedef {{value: number, text: string, colour: string}} Rule A level line. Colours name CSS variables.
 * @typedef {{from: number, to: number, colour: string}} Span
 * @typedef {{at: number, colour: string}} Mark
 *
 * @typedef {object} Props
 * @property {string} label
 * @property {uPlot.AlignedData} data Null breaks a line. Times are in seconds.
 * @property {Trace[]} traces
 * @property {[number, number]} [times] Makes the bottom axis one of time, over this range.
 * @property {boolean} [isFlag] Its values are false and true, so it needs little height.
 * @property {number[]} [levels] Values that the side axis must reach.
 * @property {Rule[]} [rules]
 * @property {Span[]} [spans]
 * @property {Mark[]} [marks]
 * @property {(index: number | null) => void} onPoint
 * @property {(from: number, to: number) => void} [onZoom]
 */

const css = (/** @type {string} */ name) => getComputedStyle(document.documentElement).getPropertyValue(name);

/** The class that gives a legend's entry the colour of its trace. */
export const seriesClass = (/** @type {number} */ colour) => `series-${colour % COLOURS}`;

/** A number in the little room that an axis or a legend has. */
export function numeral(/** @type {number} */ value) {
  const size = Math.abs(value);
  return size >= 1e7 || (size > 0 && size < 1e-4) ? Number(value.toPrecision(6)).toExponential() : String(rounded(value));
}

/** @type {uPlot.Axis.Values} */
const timeLabels = (_plot, splits, _axis, _space, stepS) =>
  splits.map((time, index) => {
    const [day, hour] = new Date(time * 1000).toLocaleString("sv").split(" ");
    if (stepS >= DAY_S) return day;
    const shown = stepS >= 60 ? hour.slice(0, 5) : hour;
    const isNewDay = index === 0 || day !== new Date(splits[index - 1] * 1000).toLocaleDateString("sv");
    return isNewDay ? `${shown}\n${day}` : shown;
  });

/** A point with a break on both sides has no line to show it. @type {(plot: uPlot, series: number) => number[]} */
function lonePoints(plot, series) {
  const known = [...plot.data[series]].map((value, index) => ({ value, index })).filter((it) => it.value !== undefined);
  const isLone = (/** @type {number} */ at) => known[at].value !== null && known[at - 1]?.value == null && known[at + 1]?.value == null;
  return known.filter((_, at) => isLone(at)).map((it) => it.index);
}

/** @type {(trace: Trace) => uPlot.Series} */
function seriesOf({ style, colour }) {
  const stroke = () => css(`--${seriesClass(colour)}`);
  const dots = { show: true, size: 5, stroke, fill: stroke };
  const line = { stroke, width: 1.75, points: { ...dots, filter: lonePoints } };
  return {
    line,
    steps: { ...line, paths: uPlot.paths.stepped?.({ align: 1 }) },
    dots: { stroke, width: 0, points: dots },
    "joined dots": { stroke, width: 1.25, points: dots },
    "hollow dots": { stroke, width: 0, points: { ...dots, size: 8, width: 1.5, fill: () => css("--surface") } },
    low: { stroke: "transparent", points: { show: false } },
    high: { stroke: "transparent", points: { show: false } },
  }[style];
}

/** @type {(plot: uPlot, props: Props) => void} */
function drawSpans(plot, { spans = [] }) {
  const { ctx, bbox } = plot;
  for (const { from, to, colour } of spans) {
    const left = Math.max(bbox.left, plot.valToPos(from, "x", true));
    const right = Math.min(bbox.left + bbox.width, plot.valToPos(to, "x", true));
    ctx.fillStyle = css(colour);
    if (right >= left) ctx.fillRect(left, bbox.top, Math.max(right - left, 2 * uPlot.pxRatio), bbox.height);
  }
}

/** @type {(plot: uPlot, props: Props) => void} */
function drawRulesAndMarks(plot, { rules = [], marks = [] }) {
  const [{ ctx, bbox }, px] = [plot, uPlot.pxRatio];
  Object.assign(ctx, { font: `${FONT_PX * px}px system-ui`, textAlign: "left", textBaseline: "bottom", lineWidth: px });
  for (const { at, colour } of marks) {
    const x = plot.valToPos(at, "x", true);
    ctx.fillStyle = css(colour);
    if (x >= bbox.left) ctx.fill(new Path2D(`M${x} ${bbox.top}l${-4 * px} ${-7 * px}h${8 * px}z`));
  }
  ctx.setLineDash([5 * px, 4 * px]);
  /** @type {number[]} */
  const written = [];
  for (const { value, text, colour } of rules) {
    const y = plot.valToPos(value, "y", true);
    if (y < bbox.top || y > bbox.top + bbox.height) continue;
    ctx.strokeStyle = ctx.fillStyle = css(colour);
    ctx.stroke(new Path2D(`M${bbox.left} ${y}h${bbox.width}`));
    if (written.every((other) => Math.abs(other - y) > FONT_PX * px)) ctx.fillText(text, bbox.left + 6 * px, y - 2 * px);
    written.push(y);
  }
}

/** @type {(low: number | null, high: number | null, levels?: number[]) => uPlot.Range.MinMax} */
function padded(low, high, levels = []) {
  const values = [low, high, ...levels].filter((it) => it !== null);
  const [least, most] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  const margin = (most - least || Math.abs(most) || 1) * 0.1;
  return [least - margin, most + margin];
}

/** @type {(size: {width: number, height: number}, latest: {current: Props}) => uPlot.Options} */
function options(size, latest) {
  const { traces, times, isFlag, onZoom } = latest.current;
  /** @type {uPlot.Axis} */
  const axis = {
    stroke: () => css("--muted"),
    font: `${FONT_PX}px system-ui`,
    ticks: { show: false },
    grid: { stroke: () => css("--grid"), width: 1 },
    values: (_, splits) => splits.map(numeral),
  };
  /** @type {(draw: (plot: uPlot, props: Props) => void) => (plot: uPlot) => void} */
  const apart = (draw) => (plot) => {
    plot.ctx.save();
    draw(plot, latest.current);
    plot.ctx.restore();
  };
  /** @param {uPlot} plot */
  function zoom(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    if (width >= MIN_DRAG_PX) latest.current.onZoom?.(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
  }
  const bands = traces.flatMap(({ style, colour }, index) =>
    style === "high" ? [{ series: /** @type {[number, number]} */ ([index + 1, index]), fill: () => `${css(`--${seriesClass(colour)}`)}33` }] : [],
  );
  return {
    ...size,
    padding: [10, 18, 0, 0],
    legend: { show: false },
    cursor: {
      y: false,
      points: { show: false },
      drag: { x: Boolean(onZoom), y: false, setScale: false },
      // Plots of the same time share one cursor. A drag zooms once, where it was made.
      sync: times && { key: "time", filters: { pub: (event) => event === "mousemove" } },
    },
    hooks: {
      drawClear: [apart(drawSpans)],
      draw: [apart(drawRulesAndMarks)],
      setCursor: [(plot) => latest.current.onPoint(plot.cursor.idx ?? null)],
      setSelect: [zoom],
    },
    scales: {
      x: { time: Boolean(times), range: ({ data: [across] }) => latest.current.times ?? padded(across[0] ?? null, across[across.length - 1] ?? null) },
      y: { range: (_, low, high) => padded(low, high, latest.current.levels) },
    },
    axes: [
      times ? { ...axis, size: 40, space: 80, values: timeLabels } : { ...axis, size: 26, space: 64 },
      { ...axis, size: 56, space: 30, ...(isFlag && { splits: [0, 1], values: () => ["false", "true"] }) },
    ],
    series: [{}, ...traces.map(seriesOf)],
    bands,
  };
}

/** @param {Props} props */
export function Chart(props) {
  const [place, plot] = [useRef(/** @type {HTMLElement | null} */ (null)), useRef(/** @type {uPlot | null} */ (null))];
  const latest = useRef(props);
  latest.current = props;
  useLayoutEffect(() => {
    const element = /** @type {HTMLElement} */ (place.current);
    const size = () => ({ width: element.clientWidth, height: element.clientHeight });
    const made = (plot.current = new uPlot(options(size(), latest), props.data, element));
    const sizes = new ResizeObserver(() => made.setSize(size()));
    const [scheme, repaint] = [matchMedia("(prefers-color-scheme: dark)"), () => made.redraw()];
    sizes.observe(element);
    scheme.addEventListener("change", repaint);
    return () => {
      sizes.disconnect();
      scheme.removeEventListener("change", repaint);
      made.destroy();
    };
  }, [JSON.stringify(props.traces)]);
  useLayoutEffect(() => plot.current?.setData(props.data), [props.data, String(props.levels)]);
  return html`<div class="chart ${props.isFlag ? "flag" : ""}" role="img" aria-label=${props.label} ref=${place} />`;
}
