// A device's state, read once a second while its page shows.

import { call, errorOf, failure } from "../api.js";
import { useNow } from "../asking.js";
import { facility, useFacility, useIsLive } from "../facility.js";
import { html } from "../html.js";
import { pause, repeat } from "../repeat.js";
import { clock, rounded, unitSign } from "../text.js";
import { useEffect, useState } from "../vendor/hooks.js";
import { Badge, Card, Problem, isPhysical } from "../widgets.js";
import { isNumeric } from "./fields.js";
import { Plot } from "./plot.js";
import { Session } from "./session.js";

const EVERY_MS = 1000;
const AFTER_FAILURE_MS = 3000;
const READ_DEADLINE_MS = 4000;
const STALE_MS = 6000;
const KEPT_SAMPLES = 300;

/** @typedef {{at: number, reading?: Reading, error?: WireError}} Sample */

/** @type {(session: Session, resource_id: string) => Promise<Reading>} */
async function read(session, resource_id) {
  const { device_id, mode, safety } = session.device;
  // A session on R3 equipment makes its person responsible for it, and looking must not. Opening any takes a quorum.
  const hasSession = !(isPhysical(mode) && safety.risk_class === "R3") && facility.value?.hasQuorum;
  if (hasSession) return session.call("mhs.resource.read", { device_id, resource_id, deadline_ms: READ_DEADLINE_MS });
  /** @type {Manifest} */
  const { resources } = await call("mhs.devices.get", { device_id });
  const state = resources.find((resource) => resource.resource_id === resource_id)?.state;
  if (!state) throw failure(`${resource_id} cannot be read`);
  return { state };
}

/** @type {(device: Manifest, resourceId: string) => Sample[]} */
function useSamples(device, resourceId) {
  const [samples, setSamples] = useState(/** @type {Sample[]} */ ([]));
  useEffect(() => {
    const session = Session.hold(device);
    const end = repeat(async () => {
      if (document.hidden) return;
      const news = await read(session, resourceId).then((reading) => ({ reading }), (thrown) => ({ error: errorOf(thrown) }));
      const at = Date.now();
      setSamples((earlier) => {
        // No line is drawn across a time in which nothing was read.
        const gap = at - (earlier.at(-1)?.at ?? at) > STALE_MS ? [{ at: at - 1 }] : [];
        return [...earlier, ...gap, { at, ...news }].slice(-KEPT_SAMPLES);
      });
      if ("error" in news) await Promise.race([pause(AFTER_FAILURE_MS), facility.next()]);
    }, EVERY_MS);
    return () => {
      end();
      session.release();
    };
  }, []);
  return samples;
}

/** @type {(reading: Reading | undefined, name: string) => string} */
const qualityOf = (reading, name) => reading?.["x-fabric"]?.readings[name]?.quality ?? "GOOD";

/** @param {unknown} value */
function shown(value) {
  if (value === undefined || value === null) return "no value";
  if (typeof value === "number") return String(rounded(value));
  return JSON.stringify(value);
}

/** @param {{name: string, schema: Schema, samples: Sample[], latest: Sample}} props */
function Gauge({ name, schema, samples, latest }) {
  const [point, setPoint] = useState(/** @type {number | null} */ (null));
  const pointed = point === null ? undefined : samples[point];
  const { reading } = latest;
  const unit = unitSign(schema["x-mhs-unit"]);
  const [quality, isPlotted] = [qualityOf(reading, name), isNumeric(schema)];
  const values = samples.map(({ reading }) => {
    const value = reading?.state[name];
    return typeof value === "number" && qualityOf(reading, name) !== "BAD" ? value : null;
  });
  return html`
    <div class="gauge ${isPlotted ? "plotted" : ""}" role="group" aria-label=${name}>
      <div class="head">
        <span title=${schema.description}>${name} ${pointed && html`<span class="aside">was ${shown(pointed.reading?.state[name])} ${unit} at ${clock(pointed.at)}</span>`}</span>
        ${quality !== "GOOD" && html`<${Badge} tone=${quality === "BAD" ? "bad" : "warn"}>Quality ${quality}<//>`}
        <span class="value">${shown(reading?.state[name])} <small>${unit}</small></span>
      </div>
      ${isPlotted && html`<${Plot} label="Plot of ${name}" times=${samples.map(({ at }) => at / 1000)} values=${values} onPoint=${setPoint} />`}
    </div>`;
}

/** @param {{device: Manifest, resource: Resource}} props */
export function Readings({ device, resource }) {
  const [samples, now] = [useSamples(device, resource.resource_id), useNow()];
  const [latest, error] = [samples.findLast((sample) => sample.reading), samples.at(-1)?.error];
  const [view, isLive] = [useFacility(), useIsLive()];
  const isStale = latest && (error || !isLive || !view.safety.has(device.device_id) || now - latest.at > STALE_MS);
  const fields = Object.entries(resource.state_schema.properties ?? {});
  fields.sort(([, a], [, b]) => Number(isNumeric(b)) - Number(isNumeric(a)));
  const title = device.resources.length > 1 ? `Readings (${resource.resource_id})` : "Readings";
  const age = latest && (isStale
    ? html`<${Badge} tone="warn">Stale: last read at ${clock(latest.at)}<//>`
    : html`<span class="aside">Read at ${clock(latest.at)}</span>`);
  return html`
    <${Card} title=${title} aside=${age}>
      <${Problem} error=${error} />
      ${!latest && !error && html`<p class="aside">Reading…</p>`}
      ${latest && html`
        <div class="gauges ${isStale ? "outdated" : ""}">
          ${fields.map(([name, schema]) => html`<${Gauge} key=${name} name=${name} schema=${schema} samples=${samples} latest=${latest} />`)}
        </div>`}
    <//>`;
}
