// A command's fields, each with its unit.

import { html } from "../html.js";
import { dated, quantity } from "../text.js";

/** @typedef {Record<string, string | undefined>} Units By field. One inside another is `outer.inner`. */

/** @type {(device: Manifest | undefined, capabilityId: string, resource?: string | null) => Binding | undefined} */
export const bindingOf = (device, capabilityId, resource) =>
  device?.capabilities.find((it) => it.capability_id === capabilityId && it.resource === (resource ?? it.resource));

/** @type {(schema?: Schema) => Units} */
export const unitsIn = (schema) =>
  Object.fromEntries(Object.entries(schema?.properties ?? {}).map(([name, field]) => [name, field["x-mhs-unit"]]));

/** @type {(values: unknown, units?: Units, prefix?: string) => [name: string, value: string][]} */
function flattened(values, units = {}, prefix = "") {
  return Object.entries(values ?? {}).flatMap(([key, value]) => {
    const name = prefix + key;
    const isTable = typeof value === "object" && value !== null && !Array.isArray(value) && Object.keys(value).length > 0;
    return isTable ? flattened(value, units, `${name}.`) : [[name, quantity(value, Object.hasOwn(units, name) ? units[name] : "")]];
  });
}

/** @type {(values: unknown, units?: Units) => string} */
export const inLine = (values, units) => flattened(values, units).map((field) => field.join(" ")).join(", ");

/** Whole and exact. @param {{values: unknown, units?: Units}} props */
export function Values({ values, units }) {
  const fields = flattened(values, units);
  if (!fields.length) return "None";
  return fields.map(([name, value]) => html`<p><code>${name}</code> <strong class="exact">${value}</strong></p>`);
}

/** A write's output repeats its fields under these names, in the units of its input. */
const ECHOES = ["applied", "reached", "unconfirmed"];

/** @type {(receipt: Receipt) => Units} */
export function outputUnits(receipt) {
  const { input = {}, output } = receipt["x-vendor"].fabric.units ?? {};
  const echoed = ECHOES.flatMap((echo) => Object.entries(input).map(([name, unit]) => [`${echo}.${name}`, unit]));
  const read = Object.entries(output ?? {}).map(([name, unit]) => [`state.${name}`, unit]);
  return { ...Object.fromEntries([...echoed, ...read]), ...output };
}

/** A time of the record, which is read on other days and in other places. @param {{at: string}} props */
export function Dated({ at }) {
  const [day, ...hour] = dated(at).split(" ");
  return html`<time class="dated" datetime=${at} title=${at}><span>${day}</span> <span>${hour.join(" ")}</span></time>`;
}
