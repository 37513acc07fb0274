// Forms. None is modal, so that nothing ever stands between a person and the stop.

import { NO_ANSWER } from "./api.js";
import { useAction } from "./asking.js";
import { html } from "./html.js";
import { useId, useLayoutEffect, useRef, useState } from "./vendor/hooks.js";
import { Problem } from "./widgets.js";

/** @typedef {import("./html.js").Content} Content */
/** @typedef {Record<string, string>} Entries */

const MAX_REASON_CHARS = 500;

/**
 * A labelled input, or with `options` a choice. Other properties go to the element.
 * @param {{label: string, hint?: string, unit?: string, options?: [string, string][], defaultValue?: string}} props
 */
export function Field({ label, hint, unit, options, defaultValue, ...rest }) {
  const id = useId();
  const shared = { id, "aria-describedby": `${id}-unit ${id}-hint`, ...rest };
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      <div class="control">
        ${options
          ? html`<select ...${shared}>
              ${options.map(([value, text]) => html`<option value=${value} defaultSelected=${value === defaultValue}>${text}</option>`)}
            </select>`
          : html`<input autocomplete="off" spellcheck=${false} defaultValue=${defaultValue} ...${shared} />`}
        ${unit && html`<span class="unit" id="${id}-unit">${unit}</span>`}
      </div>
      ${hint && html`<p class="aside" id="${id}-hint">${hint}</p>`}
    </div>`;
}

/** @param {{required?: boolean}} props */
export const Reason = ({ required = false }) => html`
  <${Field} name="reason" label=${required ? "Reason" : "Reason (optional)"} required=${required} maxlength=${MAX_REASON_CHARS} />`;

/**
 * Hands its entries, with the name and value of the button that was pressed, to `onSend`.
 * An error goes when the person types, and when `about`, the state that the form acts on, changes.
 * @param {{label: string, about?: unknown, onSend: (entries: Entries, form: HTMLFormElement) => Promise<unknown>, children: Content}} props
 */
export function Form({ label, about, onSend, children }) {
  const { isBusy, error, run, forget } = useAction(about);
  /** @param {SubmitEvent & {currentTarget: HTMLFormElement}} event */
  function submit(event) {
    event.preventDefault();
    const form = event.currentTarget;
    const entries = /** @type {Entries} */ (Object.fromEntries(new FormData(form)));
    const button = /** @type {HTMLButtonElement | null} */ (event.submitter);
    run(() => onSend(button?.name ? { ...entries, [button.name]: button.value } : entries, form));
  }
  const doubt = error?.mhs_code === NO_ANSWER && { ...error, remediation: "It may still have been done. Look before you try again." };
  return html`<form aria-label=${label} aria-busy=${isBusy} onSubmit=${submit} onInput=${forget}>${children}<${Problem} error=${doubt || error} /></form>`;
}

/**
 * The buttons of a decision. A disabled first button keeps Enter in a field from choosing one.
 * @param {{choices: {value: string, label: string, style?: string}[]}} props
 */
export const Choices = ({ choices }) => html`
  <div class="buttons">
    <button disabled hidden />
    ${choices.map(({ value, label, style }) => html`<button name="choice" value=${value} class=${style}>${label}</button>`)}
  </div>`;

/**
 * A button that first says what it will do, and asks for a reason.
 * @param {{verb: string, subject: string, warning: string, needsReason?: boolean, keep?: string,
 *   onConfirm: (reason: string | null) => Promise<unknown>}} props
 */
export function Confirm({ verb, subject, warning, needsReason, keep = "Keep it", onConfirm }) {
  const [isOpen, setOpen] = useState(/** @type {boolean | undefined} */ (undefined));
  const place = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(() => {
    if (isOpen !== undefined) /** @type {HTMLElement} */ (place.current?.querySelector("input, button"))?.focus();
  }, [isOpen]);
  const label = `${verb} ${subject}`;
  return html`
    <div class="confirm" ref=${place}>
      ${isOpen
        ? html`<${Form} label=${label} onSend=${(/** @type {Entries} */ { reason }) => onConfirm(reason || null).then(() => setOpen(false))}>
            <p>${warning}</p>
            <${Reason} required=${needsReason} />
            <div class="buttons">
              <button class="danger">${verb === "Cancel" ? "Yes, cancel it" : verb}</button>
              <button type="button" onClick=${() => setOpen(false)}>${keep}</button>
            </div>
          <//>`
        : html`<button class="small" aria-label=${label} onClick=${() => setOpen(true)}>${verb}…</button>`}
    </div>`;
}
