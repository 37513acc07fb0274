import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { Values, bindingOf, unitsIn } from "../evidence/values.js";
import { useFacility } from "../facility.js";
import { html } from "../html.js";

/**
 * The input of a command that has no receipt yet, with the units of the device's schema.
 * @param {{deviceId: string, capabilityId: string, resource?: string | null, input?: Fields}} props
 */
export function ExactInput({ deviceId, capabilityId, resource, input }) {
  // An operator may decide about a device that they cannot read.
  const isReadable = useFacility().devices.has(deviceId);
  const describe = async () => (isReadable ? call("mhs.devices.get", { device_id: deviceId, include_state: false }) : undefined);
  /** @type {{answer?: Manifest}} */
  const { answer: device } = useAnswer(describe, [isReadable]);
  return html`<${Values} values=${input} units=${unitsIn(bindingOf(device, capabilityId, resource)?.input_schema)} />`;
}
