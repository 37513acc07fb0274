// One alarm, and what an operator can do about it.

import { me } from "../account.js";
import { call } from "../api.js";
import { Field, Form, Reason } from "../forms.js";
import { keyOf } from "../history/view.js";
import { html } from "../html.js";
import { historyLink } from "../route.js";
import { clock, duration, pathOf, quantity, tagged } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Badge, DeviceName, withCode } from "../widgets.js";

const HOUR_MS = 3_600_000;
const SHELF_TIMES = Object.entries({ "1 hour": 1, "8 hours": 8, "1 day": 24, "7 days": 168, "30 days": 720 }).map(([text, hours]) => [`${hours * HOUR_MS}`, text]);
const ACTIONS = { notify: "", safe: "It takes the device to its safe state.", stop: "It stops the device." };

/** @typedef {Api.AlarmStatus} Alarm */
/** @typedef {"Acknowledge" | "Shelve" | "Unshelve" | "Remove"} Verb */

/** @type {(alarm: Alarm) => [import("../widgets.js").Tone, string]} */
function stateOf({ state, severity, raised_at }) {
  const raised = severity === "major" ? "bad" : "warn";
  if (state === "no_data") return [raised_at ? raised : "unknown", "No data"];
  if (state === "unacknowledged") return ["warn", "Ended, not acknowledged"];
  return state === "ok" ? ["good", "In order"] : state === "active" ? [raised, "Active"] : ["warn", "Acknowledged"];
}

/** @param {Api.AlarmRule} rule */
function inWords({ field, min, max, max_rate, for_ms, action }) {
  const causes = [min != null && `is below ${min}`, max != null && `is above ${max}`, max_rate != null && `changes by over ${max_rate} a second`].filter(Boolean);
  const broken = causes.length ? `${causes.join(" or ")}${for_ms ? ` for ${duration(for_ms)}` : ""}, or ` : "";
  return `Raised when \`${field}\` ${broken}cannot be read. ${ACTIONS[action]}`;
}

/** @type {(alarm: Alarm) => Verb[]} */
function verbsFor({ id, raised_at, acknowledged, shelved, rule }) {
  // A profile's rule has its device in its id, and goes only with the profile.
  const verbs = [raised_at && !acknowledged && "Acknowledge", shelved ? "Unshelve" : "Shelve", rule?.id === id && "Remove"];
  return /** @type {Verb[]} */ (verbs.filter(Boolean));
}

/** @type {(id: string, verb: Verb, entries: import("../forms.js").Entries) => Promise<unknown>} */
function send(id, verb, { reason, for_ms = "0", suspend }) {
  if (verb === "Remove") return call("x-fabric.alarms.remove", { id });
  if (verb === "Acknowledge") return call("x-fabric.alarms.acknowledge", { id, reason });
  return call("x-fabric.alarms.shelve", { id, reason, for_ms: Number(for_ms), suspend_action: Boolean(suspend) });
}

/** @param {{alarm: Alarm, verb: Verb, onClose: () => void, onChange: () => Promise<void>}} props */
function Act({ alarm, verb, onClose, onChange }) {
  const acts = alarm.rule && alarm.rule.action !== "notify";
  const meaning = {
    Acknowledge: "It says that you know, and ends the escalation. The alarm stays while its cause lasts.",
    Shelve: `Nobody is notified of it meanwhile. It is still judged and recorded${acts ? ", and still acts unless you suspend that" : ""}.`,
    Unshelve: "It is notified again, and acts again, from now.",
    Remove: "The bench stops watching this field for it.",
  };
  /** @param {import("../forms.js").Entries} entries */
  async function act(entries) {
    await send(alarm.id, verb, entries);
    onClose();
    await onChange();
  }
  return html`
    <${Form} label="${verb} ${alarm.id}" about=${alarm.revision} onSend=${act}>
      <p class="aside">${meaning[verb]}</p>
      <div class="fields">
        ${verb !== "Remove" && html`<${Reason} required />`}
        ${verb === "Shelve" && html`<${Field} name="for_ms" label="For" options=${SHELF_TIMES} />`}
      </div>
      ${verb === "Shelve" && acts && html`<label class="check"><input type="checkbox" name="suspend" />Suspend its action: it will not switch the device off</label>`}
      <div class="buttons"><button class=${verb === "Remove" ? "danger" : "primary"}>${verb}</button><button type="button" onClick=${onClose}>Not now</button></div>
    <//>`;
}

/** @param {{alarm: Alarm, onChange: () => Promise<void>}} props */
export function AlarmItem({ alarm, onChange }) {
  const { id, device_id, rule, raised_at, acknowledged, shelved } = alarm;
  const [chosen, choose] = useState(/** @type {Verb | null} */ (null));
  const [[tone, word], verbs] = [stateOf(alarm), me().isOperator ? verbsFor(alarm) : []];
  const verb = verbs.find((it) => it === chosen);
  const plot = device_id && historyLink(device_id, rule?.resource && keyOf({ path: pathOf(device_id), resource: rule.resource, field: rule.field }));
  return html`
    <li class="alarm ${tone}" aria-label=${id}>
      <div>
        <div class="heading">
          <h3>${id}</h3><${Badge} tone=${tone}>${word}<//><span class="tag">${alarm.severity}</span>
          <span class="aside">${device_id ? html`<${DeviceName} id=${device_id} /> · <a href=${plot}>History</a>` : alarm.process}</span>
        </div>
        ${raised_at && html`<p>Since ${clock(raised_at)}: ${withCode(alarm.message)}. ${withCode(alarm.guidance)}</p>`}
        ${rule && html`<p class="aside">${withCode(inWords(rule))}</p>`}
        ${acknowledged && html`<p class="aside">Acknowledged ${tagged(acknowledged)}</p>`}
        ${shelved && html`<p class="aside">
          ${shelved.suspends_action && html`<strong>Its action is suspended. </strong>`}Shelved until ${clock(shelved.until)} by ${shelved.note.by}: ${quantity(shelved.note.reason)}
        </p>`}
      </div>
      ${verb
        ? html`<${Act} alarm=${alarm} verb=${verb} onClose=${() => choose(null)} onChange=${onChange} />`
        : html`<div class="buttons">${verbs.map((it) => html`<button key=${it} class="small" aria-label="${it} ${id}" onClick=${() => choose(it)}>${it}…</button>`)}</div>`}
    </li>`;
}
