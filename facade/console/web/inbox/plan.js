import { html } from "../html.js";
import { Question, Tasks } from "../plans/question.js";
import { PlanStatus, situationOf, usePlan } from "../plans/state.js";
import { Steering } from "../plans/steering.js";
import { Steps } from "../plans/steps.js";
import { planLink } from "../route.js";
import { counted } from "../text.js";
import { Problem, withCode } from "../widgets.js";

/** @param {{plan: Plan}} props */
const Heading = ({ plan }) => html`
  <div class="heading"><h3><a href=${planLink(plan.plan_id)}>${plan.name}</a></h3><${PlanStatus} plan=${plan} /></div>`;

/** @param {{listed: Plan, onAnswer: () => void}} props A plan that waits for a person. */
export function PlanItem({ listed, onAnswer }) {
  const { answer: plan, error } = usePlan(listed.plan_id);
  return html`
    <div class="plan-item" role="article" aria-label="Plan ${listed.name}">
      <${Heading} plan=${listed} />
      <p class="aside">Revision ${listed.revision} · run by ${listed.principal} · ${listed.steps_done} of ${counted(listed.steps_total, "step")} done</p>
      <${Problem} error=${error} />
      ${listed.paused && html`<p>${situationOf(listed)}</p><${Steering} plan=${listed} onDone=${onAnswer} />`}
      ${plan?.question && plan.question.number === listed.question?.number && html`<${Question} key=${plan.question.number} plan=${plan} onDone=${onAnswer} />`}
      <${Tasks} plan=${listed} onDone=${onAnswer} />
      ${plan && html`<${Steps} plan=${plan} />`}
    </div>`;
}

/** @param {{plan: Plan}} props What has become of a plan that was answered here. */
export const AnsweredPlan = ({ plan }) => html`
  <div class="plan-item"><${Heading} plan=${plan} /><p>${withCode(situationOf(plan))}</p></div>`;
