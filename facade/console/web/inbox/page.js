// All that waits for a person.

import { me } from "../account.js";
import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { refresh, unsettledIn, useFacility, waitsForPerson } from "../facility.js";
import { html } from "../html.js";
import { listed } from "../text.js";
import { useLayoutEffect, useRef, useState } from "../vendor/hooks.js";
import { Card, Notice, Problem } from "../widgets.js";
import { ApprovalItem } from "./approval.js";
import { OutcomeItem } from "./outcome.js";
import { PlanItem } from "./plan.js";

/** @typedef {(news: string) => Promise<void>} OnDone */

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
  const view = useFacility();
  const [news, setNews] = useState("");
  const report = useRef(/** @type {HTMLElement | null} */ (null));
  const unsettled = unsettledIn(view);
  const list = async () => (unsettled.length ? (await call("x-fabric.commands.list")).commands : []);
  /** @type {{answer?: Receipt[], error?: WireError}} */
  const { answer: receipts = [], error } = useAnswer(list, [unsettled.join()], OUTCOMES_EVERY_MS);

  const approvals = [...view.approvals].sort((a, b) => a.requested_at.localeCompare(b.requested_at));
  const outcomes = receipts.filter((receipt) => unsettled.includes(receipt.command_id));
  const plans = view.plans.filter(waitsForPerson).reverse();
  const planKey = (/** @type {Plan} */ plan) => `${plan.plan_id} ${plan.question?.number} ${plan.tasks?.map((it) => it.number)}`;
  const isShifting = useShifting([...approvals.map((it) => it.approval_id), ...outcomes.map((it) => it.receipt_id), ...plans.map(planKey)]);
  const away = view.cluster.benches.filter((bench) => bench.devices.some((id) => !view.safety.has(id)));

  /** @type {OnDone} */
  async function onDone(text) {
    await refresh();
    setNews(text);
    report.current?.focus();
  }

  return html`
    <h1>Inbox</h1>
    ${!me().isOperator && html`<${Notice} tone="note">Only an operator approves and resolves. You see your own requests and plans.<//>`}
    <${Problem} error=${view.inboxError ?? error} />
    <div class="trays ${isShifting ? "shifting" : ""}">
      <div ref=${report} tabindex="-1" class="news">${news && html`<${Notice} tone="good">${news}<//>`}</div>
      <${Tray} title="Approvals" empty="No request waits."
        items=${approvals.map((it) => html`<${ApprovalItem} key=${it.approval_id} approval=${it} onDone=${onDone} />`)} />
      <${Tray} title="Unknown outcomes" empty=${unsettled.length ? "Loading…" : "None is open."}
        items=${outcomes.map((it) => html`<${OutcomeItem} key=${it.receipt_id} receipt=${it} onDone=${onDone} />`)} />
      <${Tray} title="Plans" empty="No plan waits for a person."
        items=${plans.map((it) => html`<${PlanItem} key=${planKey(it)} plan=${it} onDone=${onDone} />`)} />
    </div>
    ${away.length > 0 && html`<${Notice} tone="warn">Unknown outcomes of ${listed(away.map((bench) => bench.name))} cannot be listed: no answer comes from there.<//>`}`;
}
