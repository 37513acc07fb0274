// Where a plan stands.

import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { unsettledIn, useFacility } from "../facility.js";
import { html } from "../html.js";
import { counted, sentence, tagged } from "../text.js";
import { Badge } from "../widgets.js";

const EVERY_MS = 1000;

/** @type {Record<Plan["state"], [import("../widgets.js").Tone, word: string, meaning: string]>} */
const STATES = {
  queued: ["note", "Queued", "It has not begun."],
  running: ["note", "Running", "It goes on if you close this page."],
  paused: ["warn", "Paused", ""],
  awaiting_approval: ["warn", "Needs approval", "It waits for an operator's approval, in the inbox."],
  awaiting_decision: ["warn", "Needs a decision", "It waits for an operator's decision, and keeps its devices and outputs meanwhile."],
  awaiting_person: ["warn", "Needs a person", "It waits for an operator to do a step."],
  compensating: ["warn", "Undoing", "It is undoing its steps."],
  finalizing: ["note", "Tidying up", "It is running its `finally` steps."],
  ending: ["note", "Ending", "It waits for its benches to confirm that its outputs are off."],
  completed: ["good", "Completed", "It ran to its end."],
  failed: ["bad", "Failed", ""],
  cancelled: ["unknown", "Cancelled", ""],
  unknown: ["warn", "Outcome unknown", ""],
};

export const toneOfPlan = (/** @type {Plan} */ plan) => STATES[plan.state][0];

/** @param {{plan: Plan}} props */
export const PlanStatus = ({ plan }) => html`<${Badge} tone=${toneOfPlan(plan)}>${STATES[plan.state][1]}<//>`;

/** @param {Plan} plan */
export function situationOf({ state, paused, waits_for, error, ended_at }) {
  const pause = paused && `${state === "paused" ? "Paused" : "It pauses after the present step, as asked"} ${tagged(paused)}.`;
  const trouble = error && `${ended_at ? "It did not complete" : "It cannot complete"}: ${error.message}.`;
  return [waits_for ? `${sentence(waits_for)}.` : STATES[state][2], pause, trouble].filter(Boolean).join(" ");
}

/** @param {{plan: Plan}} props */
export const Progress = ({ plan: { steps_done, steps_total } }) => html`
  <span class="steps-done">
    <progress max=${steps_total} value=${steps_done} aria-label="Steps done" />
    <span class="aside">${steps_done.toLocaleString("en")} of ${counted(steps_total, "step")}</span>
  </span>`;

/** A hook: a plan with its steps and its whole question, asked for again whenever the facility shows a change. */
export function usePlan(/** @type {string} */ plan_id) {
  const view = useFacility();
  const listed = view.plans.find((plan) => plan.plan_id === plan_id);
  const isUnsettled = unsettledIn(view).includes(listed?.question?.command_id ?? "");
  const cues = [listed?.state, listed?.question?.number, listed?.paused?.at, isUnsettled];
  return useAnswer(() => call("x-fabric.plans.get", { plan_id }), [plan_id], listed && !listed.ended_at ? EVERY_MS : undefined, cues);
}
