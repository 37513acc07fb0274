// How far an operation has got, and how far one got that was cut short.

import { useFacility, useIsLive } from "../facility.js";
import { html } from "../html.js";
import { clock, duration, inBrief, rounded } from "../text.js";

/**
 * A hook: what is known, now, of a command that was seen running.
 * @type {(device_id: string, command_id: string) =>
 *   {tone: import("../widgets.js").Tone, word: string, detail: string, operation?: Running}}
 */
export function useProgress(device_id, command_id) {
  const [view, isLive] = [useFacility(), useIsLive()];
  const status = view.safety.get(device_id);
  if (!isLive || !status) {
    const at = status ? view.at : view.lost.get(device_id)?.at;
    return { tone: "bad", word: "Contact lost", detail: `It may still be running.${at ? ` The last word from its bench was at ${clock(at)}.` : ""}` };
  }
  const operation = status.running?.find((it) => it.command_id === command_id);
  if (operation?.cancelled_by) {
    return { tone: "warn", word: "Stopping", detail: `${operation.cancelled_by} has cancelled it. It has not confirmed its stop, and may still be running.` };
  }
  if (status.unreachable) return { tone: "bad", word: "Not answering", detail: "The instrument may still be running.", operation };
  const detail = operation ? [duration(operation.elapsed_ms), operation.progress.message].filter(Boolean).join(" · ") : "";
  return { tone: "note", word: "Running", detail, operation };
}

/** @param {{operation?: Running}} props */
export function ProgressBar({ operation }) {
  const percent = operation?.progress.percent;
  if (percent === undefined) return null;
  return html`<span class="meter"><progress max="100" value=${percent} aria-label="Progress" /> ${Math.floor(percent)} %</span>`;
}

/** @type {(receipt: Receipt, binding?: Binding) => string} How much was done by work that did not complete. */
export function extentOf({ output, progress, cancellation }, binding) {
  const values = Object.entries(output ?? {}).map(([name, value]) => [name, typeof value === "number" ? rounded(value) : value]);
  const reported = inBrief(Object.fromEntries(values), binding?.output_schema);
  if (reported && cancellation?.safe_state_achieved !== false) return `It got as far as ${reported}.`;
  const last = reported || (progress?.percent === undefined ? "" : `${rounded(progress.percent, 3)} %`);
  return last ? `How far it got is not known: its last report was ${last}.` : "How far it got is not known.";
}
