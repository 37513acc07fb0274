// The parts that pages are made of. A tone always comes with its own shape, and with words.

import { adviceFor } from "./advice.js";
import { NO_ANSWER } from "./api.js";
import { html } from "./html.js";
import { deviceLink } from "./route.js";
import { clock, pathOf, sentence, words } from "./text.js";

/** @typedef {import("./html.js").Content} Content */
/** @typedef {"good" | "warn" | "bad" | "note" | "unknown"} Tone */

const RING = "M8 1.5a6.5 6.5 0 1 0 0 13a6.5 6.5 0 1 0 0-13";
/** @type {Record<Tone, string>} */
const SHAPES = {
  good: "M3 8.5l3.5 3.5L13 4.5",
  warn: "M8 2L1.5 13.5h13zM8 6.5v3M8 11.5v.01",
  bad: "M5.3 1.5h5.4l3.8 3.8v5.4l-3.8 3.8H5.3l-3.8-3.8V5.3zM6 6l4 4M10 6l-4 4",
  note: `${RING}M8 7.5V11M8 5v.01`,
  unknown: `${RING}M3.5 12.5l9-9`,
};

/** @param {{tone: Tone}} props */
export const Icon = ({ tone }) =>
  html`<svg class="icon ${tone}" viewBox="0 0 16 16" aria-hidden="true"><path d=${SHAPES[tone]} /></svg>`;

/** @param {{tone: Tone, children: Content}} props */
export const Badge = ({ tone, children }) => html`<span class="badge ${tone}"><${Icon} tone=${tone} />${children}</span>`;

/** @type {Record<string, Tone>} */
const STATUS_TONES = { completed: "good", failed: "bad", rejected: "bad", unknown: "warn", cancelled: "unknown" };

export const toneOf = (/** @type {string} */ status) => STATUS_TONES[status] ?? "note";

/** @param {{status: string}} props The status of a receipt or of a plan's step. */
export const Status = ({ status }) => html`<${Badge} tone=${toneOf(status)}>${words(status)}<//>`;

export const isPhysical = (/** @type {Mode} */ mode) => mode === "hardware" || mode === "hybrid";

/** @param {{mode: Mode}} props */
export const ModeTag = ({ mode }) => html`<span class="tag ${isPhysical(mode) ? "physical" : ""}">${mode}</span>`;

/** @param {{tone: Tone, children: Content}} props */
export const Notice = ({ tone, children }) => html`
  <div class="notice ${tone}" role=${tone === "bad" ? "alert" : "status"}>
    <${Icon} tone=${tone} />
    <div>${children}</div>
  </div>`;

/** @param {{onClick: () => void}} props */
export const Dismiss = ({ onClick }) => html`
  <button type="button" class="bare dismiss" aria-label="Dismiss" title="Dismiss" onClick=${onClick}>
    <svg class="icon" viewBox="0 0 16 16" aria-hidden="true"><path d="M4 4l8 8M12 4l-8 8" /></svg>
  </button>`;

/** The API's messages put names between backticks. */
export const withCode = (text = "") => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

/** @param {{error: WireError}} props */
export const Explanation = ({ error }) => html`
  <p>${withCode(sentence(error.message))}</p>
  <p class="aside">${withCode(adviceFor(error))} ${error.mhs_code !== NO_ANSWER && html`<code>${error.mhs_code}</code>`}</p>`;

/** @param {{error?: WireError | null}} props */
export const Problem = ({ error }) => error && html`<${Notice} tone="bad"><${Explanation} error=${error} /><//>`;

/** @param {{title: string, error?: WireError}} props A page whose subject has not arrived, or will not. */
export const Unloaded = ({ title, error }) =>
  html`<h1>${title}</h1>${error ? html`<${Problem} error=${error} />` : html`<p class="aside">Loading…</p>`}`;

/** @param {{title: string, aside?: Content, children: Content}} props */
export const Card = ({ title, aside, children }) => html`
  <section class="card" aria-label=${title}>
    <header><h2>${title}</h2>${aside}</header>
    ${children}
  </section>`;

/** @param {{columns: string[], rows?: {key?: string, cells: Content[]}[], empty: string}} props */
export function Table({ columns, rows, empty }) {
  if (!rows?.length) return html`<p class="aside">${rows ? empty : "Loading…"}</p>`;
  return html`
    <div class="scroller">
      <table>
        <thead><tr>${columns.map((column) => html`<th scope="col">${column}</th>`)}</tr></thead>
        <tbody>${rows.map(({ key, cells }) => html`<tr key=${key}>${cells.map((cell, at) => html`<td data-column=${columns[at]}>${cell}</td>`)}</tr>`)}</tbody>
      </table>
    </div>`;
}

/** @param {{facts: [string, Content][]}} props A fact with no value is left out. */
export const Facts = ({ facts }) => html`
  <dl class="facts">${facts.map(([name, value]) => (value ? html`<dt>${name}</dt><dd>${value}</dd>` : null))}</dl>`;

/** @param {{at: string}} props */
export const Time = ({ at }) => html`<time datetime=${at} title=${at}>${clock(at)}</time>`;

/** @param {{id: string}} props The cluster's own device has no page. */
export const DeviceName = ({ id }) =>
  pathOf(id) === "control" ? "control" : html`<a class="name" href=${deviceLink(id)}>${pathOf(id)}</a>`;
