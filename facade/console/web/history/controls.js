// Choosing the fields and the time of a plot.

import { useAnswer } from "../asking.js";
import { seriesClass } from "../chart.js";
import { useFacility } from "../facility.js";
import { Field, Form } from "../forms.js";
import { html } from "../html.js";
import { naturally, pathOf, zone } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Problem } from "../widgets.js";
import { periodOf } from "./load.js";
import { RECENT, keyOf, linkBetween, linkWith, recentIn, timesIn } from "./view.js";

export const MAX_FIELDS = 8;

/** @typedef {import("./view.js").Source} Source */

/** Those that have a history which can be plotted, numbers before flags. @type {(device?: Manifest) => Source[]} */
export function fieldsOf(device) {
  if (!device) return [];
  const ofTypes = (/** @type {string[]} */ types) =>
    device.resources.flatMap(({ resource_id: resource, state_schema }) =>
      Object.entries(state_schema.properties ?? {})
        .filter(([field, { type }]) => [type].flat().some((it) => types.includes(it ?? "")) && periodOf(device, resource, field) > 0)
        .map(([field]) => ({ path: pathOf(device.device_id), resource, field })),
    );
  return [...ofTypes(["number", "integer"]), ...ofTypes(["boolean"])];
}

const go = (/** @type {string} */ link) => void (location.hash = link);

/** @param {{query: URLSearchParams, sources: Source[], describe: (path: string) => Promise<Manifest | undefined>}} props */
export function FieldChoice({ query, sources, describe }) {
  const paths = [...useFacility().devices.keys()].map(pathOf).sort(naturally);
  const [picked, setPicked] = useState("");
  const path = picked || (sources[0]?.path ?? paths[0]);
  const { answer: device, error } = useAnswer(() => describe(path), [path]);
  const keys = sources.map(keyOf);
  // An empty `field` says that none is chosen, where no `field` at all stands for the device's own.
  const choose = (/** @type {string[]} */ chosen) => go(linkWith(query, { field: chosen.length ? chosen : [""] }));
  const named = (/** @type {Source} */ it) => (device && device.resources.length > 1 ? `${it.resource}.${it.field}` : it.field);
  const offered = fieldsOf(device).filter((it) => !keys.includes(keyOf(it)));
  return html`
    <div class="toolbar start">
      <${Field} label="Device" value=${path} options=${paths.map((it) => [it, it])}
        onChange=${(/** @type {Event & {currentTarget: HTMLSelectElement}} */ event) => setPicked(event.currentTarget.value)} />
      <div class="chips" role="group" aria-label="Fields">
        ${sources.map((it, colour) => html`
          <button key=${keyOf(it)} class="chip key ${seriesClass(colour)}" aria-pressed="true" onClick=${() => choose(keys.filter((key) => key !== keyOf(it)))}>
            ${it.path === path ? named(it) : `${it.path} ${it.field}`}
          </button>`)}
        ${sources.length < MAX_FIELDS
          ? offered.map((it) => html`<button key=${keyOf(it)} class="chip" aria-pressed="false" onClick=${() => choose([...keys, keyOf(it)])}>${named(it)}</button>`)
          : html`<span class="aside">At most ${MAX_FIELDS} fields are plotted together.</span>`}
        ${device && !fieldsOf(device).length && html`<span class="aside">${path} has no number with a history.</span>`}
      </div>
    </div>
    <${Problem} error=${error} />`;
}

/** As a `datetime-local` input writes it. */
const localTime = (/** @type {number} */ ms) => new Date(ms).toLocaleString("sv").replace(" ", "T");

/** @param {{query: URLSearchParams, times?: import("./view.js").Times}} props */
export function TimeChoice({ query, times }) {
  const [recent, [isOpen, setOpen]] = [recentIn(query), useState(false)];
  const showsLimits = query.get("limits") !== "off";

  /** @param {import("../forms.js").Entries} entries */
  async function setRange(entries) {
    const { since, until } = timesIn(new URLSearchParams(entries));
    go(linkBetween(query, since, until));
    setOpen(false);
  }
  /** @param {number} share Of the present range. */
  function shift(share) {
    const byMs = times ? (times.until - times.since) * share : 0;
    if (times) go(linkBetween(query, times.since + byMs, times.until + byMs));
  }

  return html`
    <div class="toolbar">
      <div class="segments" role="group" aria-label="Range">
        ${[...RECENT.keys()].map((last) => html`
          <button aria-pressed=${last === recent} onClick=${() => go(linkWith(query, { last: [last], since: [], until: [] }))}>${last}</button>`)}
        <button aria-pressed=${!recent} aria-expanded=${isOpen} onClick=${() => setOpen(!isOpen)}>Other…</button>
      </div>
      <div class="buttons">
        <label class="check"><input type="checkbox" checked=${showsLimits} onChange=${() => go(linkWith(query, { limits: showsLimits ? ["off"] : [] }))} />Scale to the limits</label>
        <button class="small" onClick=${() => shift(-0.5)}>Earlier</button>
        <button class="small" aria-disabled=${Boolean(recent)} onClick=${() => recent || shift(0.5)}>Later</button>
      </div>
    </div>
    ${isOpen && html`<${Range} times=${times} onSend=${setRange} />`}`;
}

/** @param {{times?: import("./view.js").Times, onSend: (entries: import("../forms.js").Entries) => Promise<void>}} props */
function Range({ times, onSend }) {
  // A range that moves on with the time must not rewrite what is being typed.
  const [first] = useState(times);
  /** @type {(name: "since" | "until", label: string) => unknown} */
  const field = (name, label) => html`
    <${Field} name=${name} label=${label} type="datetime-local" step="1" required unit=${zone(Date.now())} defaultValue=${first && localTime(first[name])} />`;
  return html`
    <${Form} label="Range" onSend=${onSend}>
      <div class="toolbar start">${field("since", "From")}${field("until", "Until")}<button class="primary">Show</button></div>
    <//>`;
}
