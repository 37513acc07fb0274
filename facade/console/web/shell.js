// What every page has around it: the stop, the way to other pages, and the state of the link.

import { Access } from "./access/page.js";
import { me, signOut } from "./account.js";
import { Alarms } from "./alarm-list/page.js";
import { raisedIn } from "./alarms.js";
import { ContactBanner, LinkBanner } from "./banners.js";
import { Device } from "./device/page.js";
import { Evidence } from "./evidence/page.js";
import { ReceiptPage } from "./evidence/receipt.js";
import { facility, inboxCount, link, memberName, watchFacility } from "./facility.js";
import { HistoryPage } from "./history/page.js";
import { html } from "./html.js";
import { Inbox } from "./inbox/page.js";
import { member } from "./members.js";
import { Notices } from "./notices.js";
import { Overview } from "./overview/page.js";
import { Plans } from "./plans/list.js";
import { PlanPage } from "./plans/page.js";
import { route } from "./route.js";
import { RunPage, Runs } from "./runs/page.js";
import { NotCertified } from "./sign-in.js";
import { StopButton, StopReport, stopOnShortcut } from "./stop.js";
import { capitalised, counted } from "./text.js";
import { useEffect, useErrorBoundary, useLayoutEffect, useRef } from "./vendor/hooks.js";
import { silentBenches } from "./view.js";
import { Badge, Notice } from "./widgets.js";

/** Each page, and the tab that it stands under. */
const PAGES = new Map([
  ["overview", { Page: Overview, tab: "overview" }],
  ["device", { Page: Device, tab: "overview" }],
  ["inbox", { Page: Inbox, tab: "inbox" }],
  ["alarms", { Page: Alarms, tab: "alarms" }],
  ["plans", { Page: Plans, tab: "plans" }],
  ["plan", { Page: PlanPage, tab: "plans" }],
  ["runs", { Page: Runs, tab: "runs" }],
  ["run", { Page: RunPage, tab: "runs" }],
  ["history", { Page: HistoryPage, tab: "history" }],
  ["evidence", { Page: Evidence, tab: "evidence" }],
  ["receipt", { Page: ReceiptPage, tab: "evidence" }],
  ["access", { Page: Access, tab: "access" }],
]);
const TABS = ["overview", "inbox", "alarms", "plans", "runs", "history", "evidence", "access"];

/** @type {Record<import("./facility.js").LinkState["state"], [import("./widgets.js").Tone, string]>} */
const LINK_STATES = {
  connecting: ["note", "Connecting"],
  live: ["good", "Live"],
  stale: ["warn", "Stale"],
  down: ["bad", "Link down"],
};

/** @type {(state: keyof typeof LINK_STATES, view: import("./view.js").View | null) => [import("./widgets.js").Tone, string]} */
function contactOf(state, view) {
  if (state !== "live" || !view) return LINK_STATES[state];
  const silent = silentBenches(view).length;
  if (silent) return ["warn", `${counted(silent, "bench", "benches")} away`];
  return view.hasQuorum ? LINK_STATES.live : ["warn", "No quorum"];
}

/** A page that fails must not take the stop button with it. */
function CurrentPage() {
  const [fault] = useErrorBoundary((thrown) => reportError(thrown));
  const { page, rest, query } = route.value;
  const Page = PAGES.get(page)?.Page;
  if (fault) return html`<${Notice} tone="bad">This page could not be shown: ${String(fault)}<//>`;
  if (!Page) return html`<h1>No such page</h1><p><a href="#/">Go to the overview</a></p>`;
  return html`<${Page} rest=${rest} query=${query} />`;
}

export function Shell() {
  const [{ page, rest }, view, { state }] = [route.use(), facility.use(), link.use()];
  const [main, isFirst] = [useRef(/** @type {HTMLElement | null} */ (null)), useRef(true)];
  const [waiting, [tone, word]] = [view ? inboxCount(view) : 0, contactOf(state, view)];
  /** @type {Record<string, number>} */
  const counts = { inbox: waiting, alarms: view ? raisedIn(view).length : 0 };
  const { url } = member.use();
  const isOutdated = state === "stale" || state === "down";

  useLayoutEffect(() => {
    watchFacility();
    addEventListener("keydown", stopOnShortcut);
  }, []);
  useLayoutEffect(() => {
    if (!isFirst.current) main.current?.focus({ preventScroll: true });
    isFirst.current = false;
    scrollTo(0, 0);
    document.querySelector("nav [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  }, [page, rest]);
  useEffect(() => {
    const flag = isOutdated ? `${word} · ` : waiting ? `(${waiting}) ` : "";
    document.title = `${flag}${page === "device" ? rest : capitalised(page)} · ${me().facility} · Labfabric`;
  });

  return html`
    <div class="top">
      <header class="bar">
        <${StopButton} />
        <span class="brand"><img src="/console/icon.svg" alt="Labfabric" /><span>${me().facility}</span></span>
        <div class="ways">
          <nav aria-label="Pages">
            ${TABS.map((tab) => html`
              <a href="#/${tab}" aria-current=${PAGES.get(page)?.tab === tab ? "page" : null}>
                ${capitalised(tab)}${counts[tab] > 0 && html` <span class="count">${counts[tab]}</span>`}
              </a>`)}
          </nav>
          <span class="who" title=${me().id}>${me().name}</span>
          <button class="small" onClick=${() => signOut()}>Sign out</button>
        </div>
        <${Badge} tone=${tone}>${word}<//>
      </header>
      <${LinkBanner} />
      <${ContactBanner} />
      <${StopReport} />
    </div>
    <main ref=${main} tabindex="-1" class=${isOutdated ? "outdated" : ""}>
      <${Notices} />
      ${view ? html`<${CurrentPage} key="${page}/${rest}" hash=${route.value.hash} />` : html`<p class="aside">Loading…</p>`}
    </main>
    <footer>
      <${NotCertified} />
      <p class="aside">${isOutdated ? "Last connected" : "Connected"} to <a href="${url}/">${memberName()}</a> · <a href="${url}/console/vendor/licences.txt" target="_blank">Licences</a></p>
    </footer>`;
}
