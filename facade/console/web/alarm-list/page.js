// Every alarm: those that are raised, those on the shelf, and the rules that are in order.

import { me } from "../account.js";
import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { blindSpots, refresh, useFacility } from "../facility.js";
import { BlindSpots, Freshness } from "../freshness.js";
import { html } from "../html.js";
import { naturally } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Card, Problem, Unloaded } from "../widgets.js";
import { AlarmItem } from "./item.js";
import { NewRule } from "./rule.js";

const EVERY_MS = 5000;
const SEVERITIES = ["major", "minor", "info"];

/** What nobody knows of yet comes first, then the gravest. @type {(a: Api.AlarmStatus, b: Api.AlarmStatus) => number} */
const byUrgency = (a, b) =>
  Number(Boolean(a.acknowledged)) - Number(Boolean(b.acknowledged)) ||
  SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity) ||
  naturally(a.id, b.id);

export function Alarms() {
  const view = useFacility();
  const [isAdding, setAdding] = useState(false);
  const cue = view.cluster.alarms.map((it) => `${it.id} ${it.state} ${it.revision}`).join();
  const asked = useAnswer(() => call("x-fabric.alarms.list"), [], EVERY_MS, [cue]);
  const { answer, error, reload } = asked;
  if (!answer) return html`<${Unloaded} title="Alarms" error=${error} />`;

  async function onChange() {
    reload();
    await refresh();
  }
  const alarms = [...answer.alarms].sort(byUrgency);
  /** @type {(some: Api.AlarmStatus[], empty?: string) => unknown} */
  const list = (some, empty) =>
    some.length
      ? html`<ul class="alarms">${some.map((it) => html`<${AlarmItem} key=${it.id} alarm=${it} onChange=${onChange} />`)}</ul>`
      : html`<p class="aside">${empty}</p>`;
  const [shelved, others] = [alarms.filter((it) => it.shelved), alarms.filter((it) => !it.shelved)];
  const seesAll = !asked.isStale && view.hasQuorum && !blindSpots(view).length && !answer["x-fabric"].unreachable.length;

  return html`
    <div class="heading"><h1>Alarms</h1><${Freshness} of=${asked} /></div>
    <${BlindSpots} />
    <${Problem} error=${error} />
    <${Card} title="Raised">
      ${list(others.filter((it) => it.raised_at), seesAll ? `None is raised${shelved.length ? ", apart from any on the shelf" : ""}.` : "None that can be seen from here.")}
    <//>
    ${shelved.length > 0 && html`<${Card} title="Shelved">${list(shelved)}<//>`}
    <${Card} title="Watched">
      ${list(others.filter((it) => !it.raised_at), "No other rule is listed.")}
      ${me().isOperator && view.devices.size > 0 && html`
        <details class="action" onToggle=${(/** @type {Event & {currentTarget: HTMLDetailsElement}} */ event) => setAdding(event.currentTarget.open)}>
          <summary>Add an alarm</summary>
          ${isAdding && html`<${NewRule} taken=${alarms.map((it) => it.id)} onChange=${onChange} />`}
        </details>`}
    <//>`;
}
