// The data of a plan or of a label: its plots, its latest rows, and its file.

import { useAction, useAnswer } from "../asking.js";
import { numeral } from "../chart.js";
import { Freshness } from "../freshness.js";
import { html } from "../html.js";
import { pause } from "../repeat.js";
import { evidenceLink } from "../route.js";
import { clock, counted, unitSign } from "../text.js";
import { useRef } from "../vendor/hooks.js";
import { Card, Notice, Problem } from "../widgets.js";
import { RunPlots } from "./plots.js";
import { bareName, fetchTable, saveTable } from "./table.js";

const PLAN_EVERY_MS = 1000;
/** Nothing says when a script has ended, so the run of a label may always grow. */
const LABEL_EVERY_MS = 5000;
/** Each look has the member read the whole run, so a long one is looked at less often. */
const REST_FOR_EACH_MS = 4;
const SHOWN_ROWS = 8;
const MAX_CELL_CHARS = 60;
/** An instrument's own times come as text. */
const TIMESTAMP = /^\d{4}-\d\d-\d\dT[\d:.]+Z$/;

/** @typedef {import("./table.js").Run} Run */

/** @type {(cell: unknown, column: Api.Column) => string} */
function cellText(cell, { kind, name }) {
  if (cell === null) return "";
  if (Array.isArray(cell)) return counted(cell.length, "number");
  if (typeof cell === "number") return numeral(cell);
  const text = kind === "time" || (name.endsWith("_at") && TIMESTAMP.test(String(cell))) ? clock(String(cell)) : String(cell);
  return text.length > MAX_CELL_CHARS ? `${text.slice(0, MAX_CELL_CHARS)}…` : text;
}

/** @param {{table: import("./table.js").RunTable}} props */
function Rows({ table: { columns, rows } }) {
  const first = Math.max(0, rows.length - SHOWN_ROWS);
  const shown = rows.slice(first);
  const places = [...columns.keys()].filter((place) => columns[place].role !== "receipts" && shown.some((row) => row[place] !== null && row[place] !== ""));
  return html`
    <div class="data-rows" tabindex="0" role="group" aria-label="The latest rows">
      <table>
        <thead><tr>
          <th scope="col">Row</th>
          ${places.map((place) => html`<th scope="col">${bareName(columns[place])} ${unitSign(columns[place].unit) && `(${unitSign(columns[place].unit)})`}</th>`)}
        </tr></thead>
        <tbody>${shown.map((row, at) => html`<tr><th scope="row">${first + at + 1}</th>${places.map((place) => html`<td>${cellText(row[place], columns[place])}</td>`)}</tr>`)}</tbody>
      </table>
    </div>`;
}

/** @param {{run: Run, name: string, isLive?: boolean}} props `name` is that of the file. `isLive` is for a plan that has not ended. */
export function RunData({ run, name, isLive = false }) {
  const restUntil = useRef(0);
  const everyMs = "labels" in run ? LABEL_EVERY_MS : isLive ? PLAN_EVERY_MS : undefined;
  async function look() {
    if (everyMs) await pause(Math.max(0, restUntil.current - Date.now()));
    const began = Date.now();
    const table = await fetchTable(run);
    restUntil.current = Date.now() + (Date.now() - began) * REST_FOR_EACH_MS;
    return { ...table, wasLive: isLive };
  }
  const asked = useAnswer(look, [JSON.stringify(run)], everyMs, [isLive]);
  const [{ answer: table, error }, saving] = [asked, useAction()];
  const label = Object.entries("labels" in run ? run.labels : { plan: run.plan_id })[0].join("=");
  // That a running plan's table is not whole is no news.
  const [gaps, notes] = table?.wasLive ? [[], [...table.gaps, ...table.notes]] : [table?.gaps ?? [], table?.notes ?? []];

  const tools = html`
    <div class="buttons">
      <${Freshness} of=${asked} />
      ${table && html`<span class="aside">${counted(table.total, "row")}${table.wasLive && " so far"}</span>`}
      <a href=${evidenceLink({ label })}>Receipts</a>
      ${Boolean(table?.total) && html`
        <button class="small" aria-disabled=${saving.isBusy} onClick=${() => saving.run(() => saveTable(run, name))}>Download CSV</button>`}
    </div>`;
  return html`
    <${Card} title="Data" aside=${tools}>
      <${Problem} error=${error ?? saving.error} />
      ${gaps.length > 0 && html`<${Notice} tone="warn"><strong>This table is not whole.</strong> ${gaps.join(". ")}.<//>`}
      ${!table && !error && html`<p class="aside">Loading…</p>`}
      ${table?.total === 0 && html`<p class="aside">It has no row${isLive && " yet"}.</p>`}
      ${table && table.total > 0 && html`<${RunPlots} table=${table} /><${Rows} table=${table} />`}
      ${table && table.rows.length < table.total && html`<${Notice} tone="note">The first ${counted(table.rows.length, "row")} are shown. The file has all.<//>`}
      ${notes.map((note) => html`<p class="aside">${note}.</p>`)}
    <//>`;
}
