// All that waits for a person.

import { me } from "../account.js";
import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { blindSpots, unsettledIn, unsettledOutsidePlans, useFacility, useIsLive, waitsForPerson } from "../facility.js";
import { BlindSpots } from "../freshness.js";
import { html } from "../html.js";
import { useLayoutEffect, useState } from "../vendor/hooks.js";
import { Card, Notice, Problem } from "../widgets.js";
import { ApprovalItem } from "./approval.js";
import { OutcomeItem } from "./outcome.js";
import { AnsweredPlan, PlanItem } from "./plan.js";

const OUTCOMES_EVERY_MS = 10_000;
/** When the list changes, another request may slide under a finger that is on its way down. */
const SETTLE_MS = 700;

/** @param {{title: string, items: unknown[], empty: string}} props */
const Tray = ({ title, items, empty }) =>
  html`<${Card} title=${title}>${items.length ? items : html`<p class="aside">${empty}</p>`}<//>`;

/** True for a moment after an entry of `keys` has come or gone. */
function useShifting(/** @type {string[]} */ keys) {
  const [settled, setSettled] = useState(keys.join());
  useLayoutEffect(() => {
    const timer = setTimeout(() => setSettled(keys.join()), SETTLE_MS);
    return () => clearTimeout(timer);
  }, [keys.join()]);
  return settled !== keys.join();
}

export function Inbox() {
  const [view, isLive] = [useFacility(), useIsLive()];
  const [answered, setAnswered] = useState(/** @type {string[]} */ ([]));
  const waiting = view.plans.filter(waitsForPerson).reverse();
  const unsettled = unsettledOutsidePlans(view);
  const list = async () => (unsettled.length ? (await call("x-fabric.commands.list")).commands : []);
  const { answer: receipts = [], error } = useAnswer(list, [], OUTCOMES_EVERY_MS, [unsettled.join()]);

  const approvals = [...view.approvals].sort((a, b) => a.requested_at.localeCompare(b.requested_at));
  const outcomes = receipts.filter((receipt) => unsettled.includes(receipt.command_id));
  const followed = view.plans.filter((plan) => answered.includes(plan.plan_id) && !waitsForPerson(plan));
  const planKey = (/** @type {Plan} */ plan) => `${plan.plan_id} ${plan.question?.number} ${plan.tasks?.map((it) => it.number)}`;
  const isShifting = useShifting([...approvals.map((it) => it.approval_id), ...outcomes.map((it) => it.receipt_id), ...waiting.map(planKey)]);
  const none = (/** @type {string} */ text) => (view.inboxError || !isLive || !view.hasQuorum ? "Not known." : text);
  const known = unsettledIn(view).length ? "The plan below asks about its own. No other is open." : "None is open.";
  const noOutcome = !isLive || blindSpots(view).length ? "Not known: some devices cannot be seen from here." : known;

  return html`
    <h1>Inbox</h1>
    ${!me().isOperator && html`<${Notice} tone="note">Only an operator approves and resolves. You see your own requests and plans.<//>`}
    <${BlindSpots} />
    <${Problem} error=${view.inboxError ?? error} />
    <div class="trays ${isShifting ? "shifting" : ""}">
      <${Tray} title="Approvals" empty=${none("No request waits.")}
        items=${approvals.map((it) => html`<${ApprovalItem} key=${it.approval_id} approval=${it} />`)} />
      <${Tray} title="Unknown outcomes" empty=${unsettled.length ? "Loading…" : noOutcome}
        items=${outcomes.map((it) => html`<${OutcomeItem} key=${it.receipt_id} receipt=${it} />`)} />
      <${Tray} title="Plans" empty=${none("No plan waits for a person.")}
        items=${waiting.map((it) => html`<${PlanItem} key=${it.plan_id} listed=${it} onAnswer=${() => setAnswered((ids) => [...ids, it.plan_id])} />`)} />
      ${followed.length > 0 && html`<${Card} title="Plans that you answered">${followed.map((it) => html`<${AnsweredPlan} key=${it.plan_id} plan=${it} />`)}<//>`}
    </div>`;
}
