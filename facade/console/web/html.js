// Templates. Every value that they show becomes a text node, so markup stays text.

import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

/** @typedef {import("./vendor/preact.js").ComponentChildren} Content */

/** Control characters but tab and newline, and the marks that reorder text. */
const UNSAFE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g;

/** @type {(child: any) => any} */
function spellOut(child) {
  if (Array.isArray(child)) return child.map(spellOut);
  if (typeof child !== "string") return child;
  return child.replace(UNSAFE, (mark) => `\\u{${mark.charCodeAt(0).toString(16)}}`);
}

export const html = htm.bind((type, props, ...children) => h(type, props, ...spellOut(children)));
