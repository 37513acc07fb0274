// From a binding's input schema to a form's fields, and from what was typed to an input.
// Limits are shown but not checked here: the bench decides, and records what it refuses.

import { failure } from "../api.js";
import { quantity, unitSign } from "../text.js";

const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

/**
 * @typedef {object} InputField
 * @property {string} name
 * @property {"choice" | "number" | "text" | "json"} kind
 * @property {unknown[]} choices
 * @property {boolean} isRequired
 * @property {string} unit
 * @property {string} hint
 */

/** @param {Limit} limit */
export function rangeOf({ min, max, allowed, unit }) {
  if (allowed) return `${allowed.map((value) => quantity(value)).join(", ")} ${unitSign(unit)}`.trim();
  if (min === undefined) return `up to ${quantity(max, unit)}`;
  return max === undefined ? `at least ${quantity(min, unit)}` : `${quantity(min)} to ${quantity(max, unit)}`;
}

/** The one type that a schema allows beside null, if there is just one. */
export function typeOf(/** @type {Schema} */ schema) {
  const types = [schema.type ?? []].flat().filter((type) => type !== "null");
  return types.length === 1 ? types[0] : undefined;
}

export const isNumeric = (/** @type {Schema} */ schema) => ["number", "integer"].includes(typeOf(schema) ?? "");

/** @type {(binding: Binding) => InputField[]} */
export function fieldsOf({ input_schema: input, "x-mhs-effective-limits": effective }) {
  return Object.entries(input?.properties ?? {}).map(([name, schema]) => {
    const limit = [effective?.limits[name] ?? []].flat().at(0);
    const choices = limit?.allowed ?? schema.enum ?? (typeOf(schema) === "boolean" ? [true, false] : []);
    const kind = choices.length ? "choice" : isNumeric(schema) ? "number" : typeOf(schema) === "string" ? "text" : "json";
    const hints = [
      limit && kind !== "choice" && rangeOf(limit),
      kind === "json" && `${typeOf(schema) ?? "any value"}, as JSON`,
      schema.default !== undefined && `by default ${quantity(schema.default)}`,
      schema.description,
    ];
    const isRequired = input?.required?.includes(name) ?? false;
    return { name, kind, choices, isRequired, unit: unitSign(schema["x-mhs-unit"]), hint: hints.filter(Boolean).join(" · ") };
  });
}

/** @type {(field: InputField, text: string) => unknown} */
function parse({ name, kind, choices, unit }, text) {
  if (kind === "text") return text;
  if (kind === "choice") return choices[Number(text)];
  if (kind === "number") {
    if (NUMBER.test(text.trim()) && Number.isFinite(Number(text))) return Number(text);
    const example = `Write it like 1.5, with a point${unit && `, in ${unit} and without the unit`}. Nothing was sent.`;
    throw failure(`the field ${name} needs a number, and ${quantity(text)} is none`, example);
  }
  try {
    return JSON.parse(text);
  } catch {
    throw failure(`the field ${name} needs JSON`, 'Write it like [1, 2] or {"x": 1}. Nothing was sent.');
  }
}

/**
 * A field that was left empty is left out.
 * @type {(fields: InputField[], entries: Record<string, string>) => Fields}
 */
export function inputOf(fields, entries) {
  const typed = fields.map((field, index) => ({ field, text: entries[`field-${index}`] }));
  return Object.fromEntries(typed.filter(({ text }) => text).map(({ field, text }) => [field.name, parse(field, text)]));
}
