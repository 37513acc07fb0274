// A form for each thing that a device can be told to do.

import { call, failure } from "../api.js";
import { useAnswer } from "../asking.js";
import { Field, Form } from "../forms.js";
import { html } from "../html.js";
import { actionOf } from "../text.js";
import { useRef } from "../vendor/hooks.js";
import { Card, Icon, Notice, Problem, isPhysical } from "../widgets.js";
import { WRITE, commands, isUnderWay, keyOf, send } from "./commands.js";
import { fieldsOf, inputOf } from "./fields.js";
import { Outcome } from "./outcome.js";

/** @typedef {{device: Manifest, binding: Binding}} Bound */

/** @type {(device: Manifest, binding: Binding) => string} */
export function titleOf(device, binding) {
  const title = binding.capability_id === WRITE ? "Settings" : (binding.title ?? actionOf(binding.capability_id));
  return device.resources.length > 1 ? `${title} (${binding.resource})` : title;
}

/** @param {Bound & {verdict: Verdict, isOpen: boolean}} props */
function Control({ device, binding, verdict, isOpen }) {
  const command = commands.use()[keyOf(device, binding)];
  const wasUsed = useRef(false);
  wasUsed.current ||= command !== undefined;
  const [fields, title, isWrite] = [fieldsOf(binding), titleOf(device, binding), binding.capability_id === WRITE];
  const needsPermit = verdict.decision === "require_approval";

  /** @type {(entries: import("../forms.js").Entries, form: HTMLFormElement) => Promise<void>} */
  async function submit(entries, form) {
    if (isUnderWay(command)) return;
    const input = inputOf(fields, entries);
    if (isWrite && !Object.keys(input).length) throw failure("there is nothing to change", "Fill in a field.");
    // A setting that stayed in the form would be sent again with the next, and might get that refused too.
    if (isWrite) form.reset();
    await send(device, binding, input, needsPermit);
    if (!isWrite && commands.value[keyOf(device, binding)]?.receipt?.status === "completed") form.reset();
  }

  const inputs = fields.map(({ name, kind, choices, isRequired, unit, hint }, index) => {
    const blank = isWrite ? "unchanged" : isRequired ? "" : "optional";
    const options = kind === "choice" ? [["", blank], ...choices.map((choice, at) => [String(at), String(choice)])] : undefined;
    return html`<${Field} name="field-${index}" label=${name} unit=${unit} hint=${hint} options=${options}
      required=${isRequired && !isWrite} placeholder=${blank} />`;
  });
  const hazards = binding.semantics?.hazards?.join(", ").replaceAll("_", " ");
  const verb = needsPermit ? "Ask for approval" : isWrite ? "Apply" : "Run";
  return html`
    <details class="action" open=${isOpen || wasUsed.current}>
      <summary>${title}</summary>
      <${Form} label=${title} onSend=${submit}>
        ${!isWrite && html`<p class="aside">${binding.semantics?.summary}</p>`}
        ${hazards && html`<p class="hazards"><${Icon} tone="warn" />Hazards: ${hazards}</p>`}
        ${inputs.length > 0 && html`<div class="fields">${inputs}</div>`}
        <div class="buttons">
          <button class="primary" aria-disabled=${isUnderWay(command)}>${verb}</button>
          ${isPhysical(device.mode) && html`<strong>This is a real instrument.</strong>`}
        </div>
        ${command && html`<${Outcome} key=${command.id} device=${device} binding=${binding} command=${command} />`}
      <//>
    </details>`;
}

/** Settings first, and a simulation's test hooks last. */
const rank = (/** @type {Binding} */ { capability_id: id }) => (id === WRITE ? 0 : id.startsWith("x-cap.mhs-test.") ? 2 : 1);

/** @param {{device: Manifest}} props */
export function Controls({ device }) {
  const { device_id, watchdog_ms } = device;
  /** @type {{answer?: {capabilities: Verdict[]}, error?: WireError}} */
  const { answer, error } = useAnswer(() => call("x-fabric.grants.explain", { device_id }), [], 10_000);
  const offers = [...device.capabilities].sort((a, b) => rank(a) - rank(b)).flatMap((binding) => {
    const verdict = answer?.capabilities.find((it) => it.capability_id === binding.capability_id);
    return verdict ? [{ binding, verdict }] : [];
  });
  const [denied, allowed] = [true, false].map((is) => offers.filter(({ verdict }) => (verdict.decision === "deny") === is));
  return html`
    <${Card} title="Controls">
      ${!answer && (error ? html`<${Problem} error=${error} />` : html`<p class="aside">Loading…</p>`)}
      ${watchdog_ms && html`<${Notice} tone="note">It has a watchdog: it goes to its safe state ${watchdog_ms} ms after you leave this page.<//>`}
      ${allowed.map(({ binding, verdict }, index) => html`
        <${Control} key=${keyOf(device, binding)} device=${device} binding=${binding} verdict=${verdict} isOpen=${index === 0} />`)}
      ${denied.map(({ binding, verdict }) => html`<p class="aside">You may not use <strong>${titleOf(device, binding)}</strong>: ${verdict.because}.</p>`)}
    <//>`;
}
