// One plot of history, with all the chosen fields that have one unit.

import { Chart, numeral, seriesClass } from "../chart.js";
import { deviceIdOf } from "../evidence/search.js";
import { useFacility } from "../facility.js";
import { html } from "../html.js";
import { clock, counted, unitSign } from "../text.js";
import { useMemo, useState } from "../vendor/hooks.js";
import uPlot from "../vendor/uplot.js";
import { Notice } from "../widgets.js";

/**
 * @typedef {import("./load.js").Series} Series
 * @typedef {import("./load.js").Loaded} Loaded
 * @typedef {import("./load.js").Stretch} Stretch
 */

/** In uPlot's join: a break in one line lasts over the times at which only the others have samples. */
const EXPAND_NULLS = 2;

const seconds = (/** @type {string} */ time) => Date.parse(time) / 1000;

/** The times in which an alarm about one of these fields, or about its whole device, had its cause. @type {(series: Series[], loaded: Loaded, present: Api.AlarmStatus[]) => Stretch[]} */
function alarmedTimes(series, { times, events }, present) {
  const concerns = (/** @type {Api.AlarmStatus} */ { device_id, rule }) =>
    series.some(({ path, field }) => device_id === deviceIdOf(path) && (rule?.field ?? field) === field);
  const [since, until] = [times.since / 1000, times.until / 1000];
  /** @type {Map<string, Stretch[]>} By the alarm's id. */
  const stretches = new Map();
  for (const receipt of [...events.values()].flatMap((it) => [...it.alarms].reverse())) {
    const [{ event, alarm }, at] = [receipt["x-vendor"].fabric.input, seconds(receipt.accepted_at)];
    if (!concerns(alarm)) continue;
    const own = stretches.get(alarm.id) ?? (event === "cleared" ? [{ from: since, to: until }] : []);
    const last = own.at(-1);
    if (event === "cleared" && last) last.to = at;
    if (event === "raised" && last?.to !== until) own.push({ from: at, to: until });
    stretches.set(alarm.id, own);
  }
  // One that was raised before the range and still lasts has no receipt in it.
  const lasting = present.filter((it) => concerns(it) && !stretches.has(it.id) && it.state !== "unacknowledged" && seconds(it.raised_at ?? "") < since);
  return [...[...stretches.values()].flat(), ...lasting.map(() => ({ from: since, to: until }))];
}

/** The value nearest to the cursor, or else the last. It always has its time, so it cannot pass for the present. @param {{series: Series, at?: number, colour: number}} props */
function Readout({ series: { path, field, unit, isFlag, columns }, at = Infinity, colour }) {
  const [times, low, high, mean] = columns;
  const place = times.findLastIndex((time, place) => time <= at && (at < Infinity || mean[place] !== null));
  const [value, least, most] = [mean[place], Number(low[place]), Number(high[place])];
  const word = value == null ? "no sample" : isFlag && least === most ? String(value === 1) : `${numeral(value)} ${unitSign(unit)}`;
  return html`
    <span class="key ${seriesClass(colour)}">
      <strong>${path} ${field}</strong> <span class="readout">${word}</span>
      ${value != null && html` <span class="aside">${least < most && `(${numeral(least)} to ${numeral(most)}) `}at ${clock(times[place] * 1000)}</span>`}
    </span>`;
}

/** @param {{series: Series[], loaded: Loaded, showsLimits: boolean, onZoom: (from: number, to: number) => void}} props */
export function Panel({ series, loaded, showsLimits, onZoom }) {
  const [point, setPoint] = useState(/** @type {number | null} */ (null));
  const tables = series.map((it) => it.columns);
  const data = useMemo(() => uPlot.join(tables, tables.map((columns) => columns.map(() => EXPAND_NULLS))), [loaded]);
  const colourOf = (/** @type {Series} */ one) => loaded.series.indexOf(one);
  const traces = series.flatMap((it) => ["low", "high", it.isFlag ? "steps" : "line"].map((style) => ({ style, colour: colourOf(it) })));

  const [levels, gaps] = [series.flatMap((it) => it.levels), series.flatMap((it) => it.gaps)];
  const alarmed = alarmedTimes(series, loaded, useFacility().cluster.alarms);
  const commands = [...new Set(series.map((it) => it.path))].flatMap((path) => loaded.events.get(path)?.commands ?? []);
  const everyRule = levels.map(({ value, name, isAlarm }) => ({
    value,
    text: `${name} ${numeral(value)} ${unitSign(series[0].unit)}`.trim(),
    colour: isAlarm ? "--bad" : "--warn",
  }));
  const rules = [...new Map(everyRule.map((it) => [it.text, it])).values()];
  const spans = [...alarmed.map((it) => ({ ...it, colour: "--alarmed" })), ...gaps.map((it) => ({ ...it, colour: "--gap" }))];
  const reached = [...(showsLimits ? levels.map((it) => it.value) : []), ...(series[0].isFlag ? [0, 1] : [])];
  const name = series.map((it) => `${it.path} ${it.field}`).join(", ");

  return html`
    <figure aria-label=${name}>
      <figcaption class="keys">${series.map((it) => html`<${Readout} series=${it} colour=${colourOf(it)} at=${point === null ? undefined : data[0][point]} />`)}</figcaption>
      ${series.flatMap((it) => it.remarks.map((remark) => html`<${Notice} tone="warn">Samples of ${it.path} ${it.field} may be missing: ${remark}.<//>`))}
      <${Chart} label="History of ${name}" data=${data} traces=${traces} times=${[loaded.times.since / 1000, loaded.times.until / 1000]}
        isFlag=${series[0].isFlag} levels=${reached} rules=${rules} spans=${spans} marks=${commands.map((it) => ({ at: seconds(it.accepted_at), colour: "--ink" }))}
        onPoint=${setPoint} onZoom=${onZoom} />
      <p class="legend aside">
        ${commands.length > 0 && html`<span class="of-command">${counted(commands.length, "command")}</span>`}
        ${alarmed.length > 0 && html`<span class="of-alarm">${counted(alarmed.length, "alarm")}</span>`}
        ${gaps.length > 0 && html`<span class="of-gap">${counted(gaps.length, "gap")}</span>`}
        ${rules.map(({ text, colour }) => html`<span class="of-level ${colour.slice(2)}">${text}</span>`)}
      </p>
    </figure>`;
}
