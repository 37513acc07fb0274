// A decision that another operator's has overtaken. Its card is gone by then, so the news must last by itself.

import { decisions } from "../evidence/search.js";
import { html } from "../html.js";
import { announce } from "../notices.js";
import { clock, pathOf } from "../text.js";
import { DeviceName } from "../widgets.js";

/** @param {Approval} approval */
async function whoDecided({ approval_id, requested_at }) {
  const recent = await decisions({ since: requested_at }).catch(() => []);
  const last = recent.find((it) => it["x-vendor"].fabric.input.approval_id === approval_id);
  if (!last) return { mayAct: true, text: "It had been decided, or had lapsed." };
  const mayAct = Boolean(last["x-vendor"].fabric.input.approve);
  return { mayAct, text: `${last.principal?.id} ${mayAct ? "approved" : "denied"} it at ${clock(last.accepted_at)}.` };
}

/** @type {(approval: Approval) => import("../html.js").Content} */
const lookAt = ({ device_id }) =>
  html`Look at ${pathOf(device_id) === "control" ? html`<a href="#/">what is running</a>` : html`<${DeviceName} id=${device_id} />`}, and stop it if it must not act.`;

/**
 * False if the card can show the error itself.
 * @type {(approval: Approval, title: string, isDenial: boolean, error: WireError) => Promise<boolean>}
 */
export async function tellOfFailure(approval, title, isDenial, error) {
  const isLate = ["approval_unknown", "already_decided"].includes(error.details?.reason);
  if (!isLate && !isDenial) return false;
  const verdict = isLate ? "did not count" : "may not have counted";
  const { mayAct, text } = isLate ? await whoDecided(approval) : { mayAct: true, text: `The answer was: ${error.message}.` };
  announce(isDenial && mayAct ? "bad" : "warn", html`
    <p><strong>Your ${isDenial ? "denial" : "approval"} ${verdict}:</strong> ${title}.</p>
    <p>${text} ${isDenial && mayAct && lookAt(approval)}</p>`);
  return true;
}

/** The request left the inbox while this person was about to decide it. @type {(approval: Approval, title: string) => Promise<void>} */
export async function tellOfOvertaking(approval, title) {
  const { mayAct, text } = await whoDecided(approval);
  announce("warn", html`<p><strong>A request was closed before you had decided:</strong> ${title}.</p><p>${text} ${mayAct && lookAt(approval)}</p>`);
}
