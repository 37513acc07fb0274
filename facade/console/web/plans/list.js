import { me } from "../account.js";
import { useFacility, useIsLive } from "../facility.js";
import { html } from "../html.js";
import { planLink } from "../route.js";
import { Card, Problem, Table, Time } from "../widgets.js";
import { PlanStatus, Progress } from "./state.js";
import { NewPlan } from "./submit.js";

/** @param {{title: string, plans: Plan[], empty: string}} props */
function PlanTable({ title, plans, empty }) {
  const rows = plans.map((plan) => ({
    key: plan.plan_id,
    cells: [
      html`<a href=${planLink(plan.plan_id)}>${plan.name}</a>`,
      html`<${PlanStatus} plan=${plan} />`,
      html`<${Progress} plan=${plan} />`,
      plan.principal,
      html`<${Time} at=${plan.submitted_at} />`,
    ],
  }));
  return html`<${Card} title=${title}><div class="plan-list"><${Table} columns=${["Plan", "State", "Progress", "Run by", "Submitted"]} rows=${rows} empty=${empty} /></div><//>`;
}

/** @param {{rest: string}} props */
export function Plans({ rest }) {
  const [{ plans, inboxError, hasQuorum }, isLive] = [useFacility(), useIsLive()];
  if (rest === "new") return html`<${NewPlan} />`;
  const none = (/** @type {string} */ how) => (inboxError || !isLive || !hasQuorum ? "Not known." : `No plan ${me().isOperator ? "" : "of yours "}${how}.`);
  return html`
    <div class="heading spread"><h1>Plans</h1><a class="button primary" href="#/plans/new">New plan</a></div>
    <${Problem} error=${inboxError} />
    <${PlanTable} title="Under way" plans=${plans.filter((plan) => !plan.ended_at)} empty=${none("is under way")} />
    <${PlanTable} title="Ended lately" plans=${plans.filter((plan) => plan.ended_at)} empty=${none("has ended lately")} />
    <p class="aside">The data of older plans is among the <a href="#/runs">runs</a>.</p>`;
}
