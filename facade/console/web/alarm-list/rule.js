// Having a bench watch a field.

import { call, failure } from "../api.js";
import { useAnswer } from "../asking.js";
import { useFacility } from "../facility.js";
import { Field, Form } from "../forms.js";
import { html } from "../html.js";
import { naturally, pathOf, unitSign } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Problem } from "../widgets.js";

const ACTIONS = [["notify", "Only notify"], ["safe", "Go to the safe state"], ["stop", "Stop the device"]];
const SEVERITIES = [["major", "Major"], ["minor", "Minor"], ["info", "Info"]];

/** @typedef {Event & {currentTarget: HTMLSelectElement}} Choice */

/** @param {{taken: string[], onChange: () => Promise<void>}} props `taken` are the ids in use. */
export function NewRule({ taken, onChange }) {
  const ids = [...useFacility().devices.keys()].sort(naturally);
  const [[device_id, setDevice], [place, setPlace]] = [useState(ids[0]), useState(0)];
  /** @type {{answer?: Manifest, error?: WireError}} */
  const { answer: device, error } = useAnswer(() => call("mhs.devices.get", { device_id, include_state: false }), [device_id]);
  const fields = (device?.resources ?? []).flatMap(({ resource_id: resource, state_schema }, _, all) =>
    Object.entries(state_schema.properties ?? {})
      .filter(([, { type }]) => [type].flat().some((it) => it === "number" || it === "integer" || it === "boolean"))
      .map(([field, schema]) => ({ resource, field, name: all.length > 1 ? `${resource}.${field}` : field, unit: unitSign(schema["x-mhs-unit"]) })),
  );
  const watched = fields.at(place);

  /** @type {(entries: import("../forms.js").Entries, form: HTMLFormElement) => Promise<void>} */
  async function set({ id, min, max, for_s, action, severity, guidance }, form) {
    if (!watched) throw failure(`${pathOf(device_id)} has no number to watch`);
    if (taken.includes(id)) throw failure(`there is already an alarm \`${id}\``, "Choose another name, or remove that one first.");
    const limits = { min: min ? Number(min) : null, max: max ? Number(max) : null, for_ms: Math.round(Number(for_s) * 1000) };
    const terms = /** @type {{action: Api.AlarmAction, severity: Api.Severity}} */ ({ action, severity });
    await call("x-fabric.alarms.set", { id, device_id, resource: watched.resource, field: watched.field, guidance, ...limits, ...terms });
    for (const input of form.querySelectorAll("input")) input.value = "";
    await onChange();
  }

  /** @param {Choice} event */
  function chooseDevice(event) {
    setDevice(event.currentTarget.value);
    setPlace(0);
  }

  return html`
    <${Form} label="Add an alarm" onSend=${set}>
      <div class="fields">
        <${Field} name="id" label="Name" required hint="Such as too-hot" />
        <${Field} label="Device" value=${device_id} options=${ids.map((id) => [id, pathOf(id)])} onChange=${chooseDevice} />
        <${Field} label="Field" value=${place} options=${fields.map((it, place) => [place, it.name])}
          onChange=${(/** @type {Choice} */ event) => setPlace(Number(event.currentTarget.value))} />
        <${Field} name="min" label="Below" type="number" step="any" unit=${watched?.unit} />
        <${Field} name="max" label="Above" type="number" step="any" unit=${watched?.unit} />
        <${Field} name="for_s" label="For at least" type="number" step="any" min="0" placeholder="0" unit="s" />
        <${Field} name="action" label="Then" options=${ACTIONS} />
        <${Field} name="severity" label="Severity" options=${SEVERITIES} />
        <${Field} name="guidance" label="What to do (optional)" />
      </div>
      <${Problem} error=${error} />
      <div class="buttons"><button class="primary">Add alarm</button></div>
    <//>`;
}
