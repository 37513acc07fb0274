// What a run measured, against what it swept.

import { Chart, numeral } from "../chart.js";
import { Field } from "../forms.js";
import { html } from "../html.js";
import { unitSign } from "../text.js";
import { useMemo, useState } from "../vendor/hooks.js";
import { bareName } from "./table.js";

const USUAL_PLOTS = 4;
/** With more, the dots hide the line. */
const MAX_JOINED_DOTS = 120;

/**
 * @typedef {import("./table.js").RunTable} RunTable
 * @typedef {{key: string, name: string, unit: string, role: Api.ColumnRole, values: (number | null)[], changes: number}} Quantity
 */

/** The table's numbers, and last the time since its first row. @type {(table: RunTable) => Quantity[]} */
function quantitiesOf({ columns, rows }) {
  /** @type {(column: Api.Column, values: (number | null)[]) => Quantity} */
  const quantity = (column, values) => ({
    key: column.name,
    name: bareName(column),
    unit: unitSign(column.unit),
    role: column.role,
    values,
    changes: values.filter((value, row) => row > 0 && value !== values[row - 1]).length,
  });
  const numbers = columns.flatMap((column, place) => (["number", "integer"].includes(column.kind) ? [quantity(column, rows.map((row) => row[place]))] : []));
  const ended = columns.findLastIndex((column) => column.role === "time");
  const times = rows.map((row) => Date.parse(row[ended]));
  const first = times.find(Number.isFinite) ?? 0;
  const elapsed = times.map((time) => (Number.isFinite(time) ? (time - first) / 1000 : null));
  return [...numbers, quantity({ name: "time since the first row", kind: "number", role: "time", unit: "s" }, elapsed)];
}

/** The loop, label or setting that changes most often, and of equals the first. Otherwise time. @param {Quantity[]} quantities */
function swept(quantities) {
  const varied = quantities.filter((it) => ["loop", "label", "set"].includes(it.role) && it.changes > 0);
  return varied.sort((a, b) => b.changes - a.changes)[0] ?? quantities[quantities.length - 1];
}

const titled = (/** @type {Quantity} */ { name, unit }) => (unit ? `${name} (${unit})` : name);

/** @param {{x: Quantity, y: Quantity, isGood: boolean[], colour: number}} props */
function Panel({ x, y, isGood, colour }) {
  const [point, setPoint] = useState(/** @type {number | null} */ (null));
  const { rows, data, style } = useMemo(() => {
    const taken = [...x.values.keys()].filter((row) => x.values[row] !== null);
    const rows = [...taken].sort((a, b) => Number(x.values[a]) - Number(x.values[b]));
    // A line through a grid, or through a sweep there and back, would join points that are no neighbours.
    const isOneSweep = rows.every((row, at) => row === taken[at]) || rows.every((row, at) => row === taken.at(-1 - at));
    const only = (/** @type {boolean} */ good) => rows.map((row) => (isGood[row] === good ? y.values[row] : null));
    const style = !isOneSweep ? "dots" : rows.length > MAX_JOINED_DOTS ? "line" : "joined dots";
    return { rows, style, data: [rows.map((row) => x.values[row]), only(true), only(false)] };
  }, [x, y]);
  const row = point === null ? y.values.findLastIndex((value) => value !== null) : rows[point];
  const [across, value] = [x.values[row], y.values[row]];
  return html`
    <figure>
      <figcaption>
        <strong>${titled(y)}</strong>
        ${value != null && across != null && html`<span class="readout">${numeral(value)} ${y.unit} <span class="aside">at ${numeral(across)} ${x.unit}</span></span>`}
      </figcaption>
      <${Chart} label="${y.name} against ${x.name}, ${rows.length} points" data=${data} onPoint=${setPoint}
        traces=${[{ style, colour }, { style: "hollow dots", colour }]} />
      <p class="aside axis-name">${titled(x)}</p>
    </figure>`;
}

/** @param {{table: RunTable}} props */
export function RunPlots({ table }) {
  const quantities = useMemo(() => quantitiesOf(table), [table]);
  const quality = table.columns.findLastIndex((column) => column.role === "quality");
  const isGood = useMemo(() => table.rows.map((row) => row[quality] === "GOOD"), [table]);
  const [across, setAcross] = useState("");
  const [picked, setPicked] = useState(/** @type {string[] | null} */ (null));

  const x = quantities.find((it) => it.key === across) ?? swept(quantities);
  const offered = quantities.filter((it) => it !== x && ["measured", "set"].includes(it.role));
  const measured = offered.filter((it) => it.role === "measured");
  const usual = [measured.filter((it) => it.changes > 0), measured, offered].find((some) => some.length) ?? [];
  const shown = picked ?? usual.slice(0, USUAL_PLOTS).map((it) => it.key);
  const toggle = (/** @type {string} */ key) => setPicked(shown.includes(key) ? shown.filter((it) => it !== key) : [...shown, key]);
  if (!offered.length && !across) return html`<p class="aside">It has no number to plot.</p>`;

  return html`
    <div class="toolbar">
      <div class="chips" role="group" aria-label="Plot">
        ${offered.map(({ key, name }) => html`<button class="chip" aria-pressed=${shown.includes(key)} onClick=${() => toggle(key)}>${name}</button>`)}
      </div>
      <${Field} label="Against" value=${x.key} options=${quantities.map((it) => [it.key, titled(it)])}
        onChange=${(/** @type {Event & {currentTarget: HTMLSelectElement}} */ event) => setAcross(event.currentTarget.value)} />
    </div>
    <div class="figures">
      ${offered.filter((it) => shown.includes(it.key)).map((y, colour) => html`<${Panel} key=${y.key} x=${x} y=${y} isGood=${isGood} colour=${colour} />`)}
    </div>
    ${isGood.includes(false) && html`<p class="aside">A hollow point is from a row whose quality is not good.</p>`}`;
}
