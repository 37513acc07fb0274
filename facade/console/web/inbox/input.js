import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { bindingOf } from "../evidence/table.js";
import { html } from "../html.js";
import { quantity } from "../text.js";

/**
 * A command's input, whole and exact, with the units of the device's schema.
 * @param {{deviceId: string, capabilityId: string, resource?: string | null, input?: Fields}} props
 */
export function ExactInput({ deviceId, capabilityId, resource, input }) {
  /** @type {{answer?: Manifest}} An operator may decide about a device that they cannot read. */
  const { answer: device } = useAnswer(() => call("mhs.devices.get", { device_id: deviceId, include_state: false }), []);
  const schemas = bindingOf(device, capabilityId, resource)?.input_schema?.properties;
  const fields = Object.entries(input ?? {});
  if (!fields.length) return "None";
  return fields.map(([name, value]) => html`<p><code>${name}</code> <strong class="exact">${quantity(value, schemas?.[name]?.["x-mhs-unit"])}</strong></p>`);
}
