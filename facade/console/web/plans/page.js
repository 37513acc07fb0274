// One plan: where it stands, what it asks, and its data as that comes in.

import { Dated } from "../evidence/values.js";
import { Freshness } from "../freshness.js";
import { html } from "../html.js";
import { RunData } from "../runs/data.js";
import { SignOff } from "../signing.js";
import { duration } from "../text.js";
import { Card, DeviceName, Facts, Notice, Problem, Unloaded, withCode } from "../widgets.js";
import { Question, Tasks } from "./question.js";
import { PlanStatus, Progress, situationOf, toneOfPlan, usePlan } from "./state.js";
import { Steering } from "./steering.js";
import { Steps } from "./steps.js";

/** @param {{plan: Plan}} props */
function About({ plan }) {
  const { started_at, ended_at } = plan;
  const took = started_at && ended_at && `after ${duration(Date.parse(ended_at) - Date.parse(started_at))}`;
  return html`<${Facts} facts=${[
    ["Run by", plan.principal],
    ["Submitted", html`<${Dated} at=${plan.submitted_at} />`],
    ["Ended", ended_at && html`<${Dated} at=${ended_at} /> <span class="aside">${took}</span>`],
    ["Devices", html`<span class="names">${plan.device_ids.map((id) => html`<${DeviceName} id=${id} />`)}</span>`],
    ["Revision", plan.revision],
    ["Id", html`<code>${plan.plan_id}</code>`],
    ["Document", html`<code>${plan.composition_digest}</code>`],
  ]} />`;
}

/** @param {{rest: string}} props `rest` is the plan's id. */
export function PlanPage({ rest: plan_id }) {
  const asked = usePlan(plan_id);
  const { answer: plan, error } = asked;
  if (error?.details?.reason === "plan_unknown") {
    return html`
      <div class="heading"><h1>Plan</h1><p class="aside"><code>${plan_id}</code> is another's, or ended long ago. This is what the record has of it.</p></div>
      <${RunData} run=${{ plan_id }} name="plan-${plan_id}" />
      <${SignOff} run=${{ plan_id }} />`;
  }
  if (!plan) return html`<${Unloaded} title="Plan" error=${error} />`;

  const situation = withCode(situationOf(plan));
  return html`
    <div class="heading"><h1>${plan.name}</h1><${PlanStatus} plan=${plan} /><${Freshness} of=${asked} /></div>
    <${Problem} error=${error} />
    <section class="card" aria-label="Progress">
      <header><${Progress} plan=${plan} /><${Steering} plan=${plan} /></header>
      ${plan.error && plan.ended_at ? html`<${Notice} tone=${toneOfPlan(plan)}>${situation}<//>` : html`<p>${situation}</p>`}
      ${plan.question && html`<${Question} key=${plan.question.number} plan=${plan} />`}
      <${Tasks} plan=${plan} />
    </section>
    ${plan.started_at && html`<${RunData} run=${{ plan_id }} name="${plan.name}-${plan_id}" isLive=${!plan.ended_at} />`}
    <div class="columns">
      <div><${Card} title="Steps"><${Steps} plan=${plan} /><//></div>
      <div><${Card} title="About"><${About} plan=${plan} /><//></div>
    </div>
    ${plan.ended_at && html`<${SignOff} run=${{ plan_id }} />`}`;
}
