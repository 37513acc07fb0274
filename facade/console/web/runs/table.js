// A run's table, fetched a page at a time.

import { call, failure } from "../api.js";
import { MAX_FILE_BYTES, download } from "../download.js";

const PAGE_ROWS = 10_000;
/** A page keeps no more than this to plot. A download has all. */
const MAX_ROWS = 100_000;
/** While a member puts a long run in order, it answers every 2 s with a page that has only a cursor. */
const MAX_PAGES = 3600;

/**
 * @typedef {{plan_id: string} | {labels: Record<string, string>}} Run
 * @typedef {{columns: Api.Column[], rows: any[][], total: number, gaps: string[], notes: string[]}} RunTable
 */

/** @type {(run: Run, csv: boolean) => AsyncGenerator<Api.DataPage>} */
async function* pagesOf(run, csv) {
  let cursor = /** @type {string | null} */ (null);
  for (let pages = 0; pages < MAX_PAGES; pages += 1) {
    /** @type {Api.DataPage} */
    const page = await call("x-fabric.data.get", { ...run, csv, cursor, limit: PAGE_ROWS });
    yield page;
    cursor = page.cursor;
    if (!cursor) return;
  }
  throw failure("the table is too long for the console", "Use `labfabric data`.");
}

/** @type {(known: string[], said: string[]) => string[]} */
const merged = (known, said) => [...new Set([...known, ...said])];

/** @param {Run} run */
export async function fetchTable(run) {
  /** @type {RunTable} */
  let table = { columns: [], rows: [], total: 0, gaps: [], notes: [] };
  for await (const { columns, rows, total_rows, gaps, notes } of pagesOf(run, false)) {
    table = { columns, rows: table.rows.concat(rows), total: total_rows ?? 0, gaps: merged(table.gaps, gaps), notes: merged(table.notes, notes) };
    if (table.rows.length >= MAX_ROWS) break;
  }
  return table;
}

/**
 * Saves the file that `labfabric data` writes. One that is not whole says so in its name, because it is opened later.
 * @type {(run: Run, name: string) => Promise<void>}
 */
export async function saveTable(run, name) {
  const parts = [];
  let [bytes, isWhole] = [0, true];
  for await (const { csv = "", gaps } of pagesOf(run, true)) {
    parts.push(new Blob([csv]));
    bytes += csv.length;
    isWhole &&= gaps.length === 0;
    if (bytes > MAX_FILE_BYTES) throw failure("the table is over 256 MiB, so nothing was saved", "Use `labfabric data`.");
  }
  download(`${name}${isWhole ? "" : "-partial"}.csv`, "text/csv", parts);
}

/** `look.voltage [V]` is `look.voltage`. */
export const bareName = (/** @type {Api.Column} */ { name, unit }) => (unit ? name.replace(` [${unit}]`, "") : name);
