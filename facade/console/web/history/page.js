// Readings over any time, with what was done and what went wrong meanwhile.

import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { deviceIdOf } from "../evidence/search.js";
import { Receipts } from "../evidence/table.js";
import { facility } from "../facility.js";
import { Freshness } from "../freshness.js";
import { html } from "../html.js";
import { dated } from "../text.js";
import { useMemo } from "../vendor/hooks.js";
import { Card, Notice, Problem } from "../widgets.js";
import { FieldChoice, MAX_FIELDS, TimeChoice, fieldsOf } from "./controls.js";
import { load } from "./load.js";
import { Panel } from "./panel.js";
import { POINTS, RECENT, keyOf, linkBetween, recentIn, sourceOf, timesIn } from "./view.js";

const MIN_EVERY_MS = 5000;
const USUAL_FIELDS = 3;
const LISTED_EVENTS = 20;

/** @typedef {import("./load.js").Loaded} Loaded */

/** Asks for each device's description once. A device that has been removed has none, and still has its history. */
function describer() {
  /** @type {Map<string, Manifest>} */
  const known = new Map();
  return async (/** @type {string} */ path) => {
    const device_id = deviceIdOf(path ?? "");
    if (!known.has(path) && facility.value?.devices.has(device_id)) known.set(path, await call("mhs.devices.get", { device_id, include_state: false }));
    return known.get(path);
  };
}

/** Fields of one unit share a plot. @param {Loaded} loaded */
function byUnit({ series }) {
  const groupOf = (/** @type {import("./load.js").Series} */ it) => (it.unit && it.unit !== "1" ? it.unit : keyOf(it));
  return [...new Set(series.map(groupOf))].map((group) => series.filter((it) => groupOf(it) === group));
}

/** @param {{loaded: Loaded}} props */
function Events({ loaded }) {
  const events = [...loaded.events.values()];
  const receipts = events.flatMap((it) => [...it.commands, ...it.alarms]).sort((a, b) => b.accepted_at.localeCompare(a.accepted_at));
  const count = receipts.length > LISTED_EVENTS && html`<span class="aside">The newest ${LISTED_EVENTS} of ${receipts.length}</span>`;
  return html`
    <${Card} title="Commands and alarms" aside=${count}>
      <${Receipts} receipts=${receipts.slice(0, LISTED_EVENTS)} empty="None was found in this time." />
    <//>`;
}

/** @param {{rest: string, query: URLSearchParams}} props `rest` is a device whose fields are plotted until others are chosen. */
export function HistoryPage({ rest, query }) {
  const describe = useMemo(describer, []);
  const own = useAnswer(() => describe(rest), [rest]);
  const chosen = [...new Set(query.getAll("field"))].filter(Boolean).slice(0, MAX_FIELDS);
  const sources = query.has("field") ? chosen.map(sourceOf) : fieldsOf(own.answer).slice(0, USUAL_FIELDS);

  const spanMs = RECENT.get(recentIn(query) ?? "");
  const inputs = [sources.map(keyOf).join(), ...["last", "since", "until"].map((name) => query.get(name))];
  const asked = useAnswer(async () => load(sources, timesIn(query), describe), inputs, spanMs && Math.max(MIN_EVERY_MS, spanMs / POINTS));
  const { answer: loaded, error } = asked;
  /** @type {(from: number, to: number) => void} */
  const zoom = (from, to) => void (location.hash = linkBetween(query, Math.floor(from * 1000), Math.ceil(to * 1000)));

  return html`
    <div class="heading"><h1>History</h1><${Freshness} of=${asked} /></div>
    <section class="card" aria-label="Fields and time">
      <${FieldChoice} query=${query} sources=${sources} describe=${describe} />
      <${TimeChoice} query=${query} times=${loaded?.times} />
    </section>
    <${Problem} error=${error ?? own.error} />
    ${!sources.length && html`<p class="aside">Choose a device, and the fields to plot. Fields of several devices can be plotted together.</p>`}
    ${sources.length > 0 && !loaded && !error && html`<p class="aside">Loading…</p>`}
    ${loaded && sources.length > 0 && html`
      <section class="card plots" aria-label="Plots">
        ${[...loaded.events.values()].some((it) => !it.isWhole) && html`
          <${Notice} tone="warn">Not every command and alarm of this time is marked: there are too many, or a bench could not be asked.<//>`}
        ${byUnit(loaded).map((series) => html`
          <${Panel} key=${series.map(keyOf).join()} series=${series} loaded=${loaded} showsLimits=${query.get("limits") !== "off"} onZoom=${zoom} />`)}
        <p class="aside">${dated(loaded.times.since)} to ${dated(loaded.times.until)}. A band spans the lowest and the highest sample. Limits are today's. Drag to zoom.</p>
      </section>
      <${Events} loaded=${loaded} />`}`;
}
