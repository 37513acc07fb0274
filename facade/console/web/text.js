// Values and names, in the words that the console shows.

/** `mhs://demo/b1/psu` is `b1/psu`. */
export const pathOf = (/** @type {string} */ deviceId) => deviceId.split("/").slice(3).join("/");

/** @type {(count: number, one: string, many?: string) => string} */
export const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

/** For the console's own words. A first word with a digit or a mark inside is an id, and stays as it is. */
export const capitalised = (/** @type {string} */ text) => text.replace(/^[a-z](?=[a-z']*([,.:]?\s|$))/, (letter) => letter.toUpperCase());

/** For a message from elsewhere, whose first word may be a name, such as that of the field `voltage`. */
export const sentence = (/** @type {string} */ text) =>
  /^(a|an|the|this|that|there|it|its|no|nobody|nothing|only|you|your|another) /.test(text) ? capitalised(text) : text;

/** A reading, without the digits that floating point adds. */
export const rounded = (/** @type {number} */ value, digits = 7) => (Number.isInteger(value) ? value : Number(value.toPrecision(digits)));

/** `awaiting_decision` is `Awaiting decision`. */
export const words = (/** @type {string} */ name) => capitalised(name.replaceAll("_", " "));

/** `cap.optics.set_power.v1` is `Set power`. */
export const actionOf = (/** @type {string} */ capabilityId) => words(capabilityId.split(".").at(-2) ?? capabilityId);

/** @type {(names: string[], most?: number) => string} */
export function listed(names, most = 8) {
  const rest = names.length - most;
  return names.slice(0, most).join(", ") + (rest > 0 ? ` and ${rest} more` : "");
}

/** @type {Record<string, string>} */
const UNIT_SIGNS = { Cel: "°C", deg: "°", 1: "" };

/** A UCUM code as it is printed. */
export const unitSign = (code = "") =>
  Object.hasOwn(UNIT_SIGNS, code) ? UNIT_SIGNS[code] : code.replace(/^u(?=[LlmsAVWg])/, "µ");

/**
 * A value exactly, with its unit. Text is quoted, so that it cannot pass for a number or a field.
 * @type {(value: unknown, unit?: string) => string}
 */
export const quantity = (value, unit) => `${JSON.stringify(value)} ${unitSign(unit)}`.trim();

/** @type {(fields: unknown, schema?: Schema) => string} */
export function inBrief(fields, schema) {
  if (typeof fields !== "object" || fields === null) return fields == null ? "" : quantity(fields);
  const set = Object.entries(fields).filter(([, value]) => value !== null);
  return set.map(([name, value]) => `${name} ${quantity(value, schema?.properties?.[name]?.["x-mhs-unit"])}`).join(", ");
}

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.max(0, Math.round(ms / 1000));
  if (seconds < 120) return `${seconds} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** The browser's time zone at that time, such as `UTC+5:30`. @param {string | number} time */
export function zone(time) {
  const minutes = -new Date(time).getTimezoneOffset();
  const [hours, rest] = [Math.floor(Math.abs(minutes) / 60), Math.abs(minutes) % 60];
  return minutes ? `UTC${minutes < 0 ? "-" : "+"}${hours}${rest ? `:${rest}` : ""}` : "UTC";
}

/** With its day and its zone. This locale writes dates as ISO 8601 does. @param {string | number} time */
export const dated = (time) => `${new Date(time).toLocaleString("sv")} ${zone(time)}`;

/**
 * In the browser's time zone, with the day and the zone unless it is today.
 * @param {string | number} time
 */
export function clock(time) {
  const [date, today] = [new Date(time), new Date()];
  return date.toDateString() === today.toDateString() ? date.toLocaleTimeString("sv") : dated(time);
}

export const tagged = (/** @type {OperatorNote} */ tag) =>
  `by ${tag.by} at ${clock(tag.at)}${tag.reason ? `: ${quantity(tag.reason)}` : ""}`;

/** Puts `b2` before `b10`. */
export const naturally = new Intl.Collator("en", { numeric: true }).compare;
