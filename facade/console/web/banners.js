// What a person must see on any page, however far it is scrolled.

import { useNow } from "./asking.js";
import { facility, link, memberName, useIsLive } from "./facility.js";
import { html } from "./html.js";
import { route } from "./route.js";
import { capitalised, clock, duration, listed, pathOf } from "./text.js";
import { useState } from "./vendor/hooks.js";
import { Dismiss, Icon } from "./widgets.js";

/**
 * A phone shows only the headline, until the person asks for more.
 * @param {{label: string, tone: import("./widgets.js").Tone, headline: string, onDismiss?: () => void,
 *   children: import("./html.js").Content}} props
 */
export function Banner({ label, tone, headline, onDismiss, children }) {
  const [isOpen, setOpen] = useState(false);
  return html`
    <section class="banner ${tone}" aria-label=${label}>
      <div>
        <${Icon} tone=${tone} />
        <div role=${tone === "bad" ? "alert" : "status"}><strong>${headline}</strong> <span class="detail ${isOpen ? "open" : ""}">${children}</span></div>
        <button class="bare more" aria-expanded=${isOpen} onClick=${() => setOpen(!isOpen)}>${isOpen ? "Less" : "More"}</button>
        ${onDismiss && html`<${Dismiss} onClick=${onDismiss} />`}
      </div>
    </section>`;
}

export function LinkBanner() {
  const [{ state, error }, view, now] = [link.use(), facility.use(), useNow()];
  if (state === "connecting" || (state === "live" && view?.hasQuorum)) return null;
  if (state === "live") {
    return html`
      <${Banner} label="Link" tone="warn" headline="No quorum: running work may be cut.">
        ${memberName()} knows no leader. Readings and stops still work; commands, resets and decisions do not.
        Nobody can renew a session, so work and owned outputs go to their safe state as theirs run out. The inbox and the record may be behind.
      <//>`;
  }
  // The age is kept from screen readers, which would read the alert again every second.
  const age = view && html`This page shows the facility as it was at ${clock(view.at)}<span aria-hidden="true">, ${duration(now - view.at)} ago</span>.`;
  return html`
    <${Banner} label="Link" tone=${error ? "bad" : "warn"} headline=${error ? `Link down: ${error.message}.` : `Stale: ${memberName()} is not answering.`}>
      ${age} No other member has been reached, so the stop button may not get through: use the physical stops.
    <//>`;
}

/**
 * About the devices of a quiet bench, unless this page saw them off and idle just before; and about the one whose page this is.
 * A page that was opened later knows nothing of them, and so warns of all.
 */
export function ContactBanner() {
  const [view, { page, rest }, isLive] = [facility.use(), route.use(), useIsLive()];
  if (!view || !isLive) return null;
  const active = [...view.lost].filter(([, { status }]) => status.output || status.running?.length);
  const unheard = (/** @type {string} */ id) => !view.safety.has(id) && !view.lost.has(id);
  const unknown = view.cluster.benches.filter((bench) => bench.devices.some(unheard)).map((bench) => bench.name);
  const names = [...active.map(([id]) => pathOf(id)), ...unknown];
  if (names.length) {
    const [subject, verb] = active.length > 1 ? ["they", "were"] : ["it", "was"];
    const headline = `No contact with ${listed(names, 2)}: ${unknown.length ? "anything there" : subject} may be on.`;
    const isNamed = names.length <= 2 && !unknown.length;
    const which = isNamed ? capitalised(subject) : listed(names.slice(0, active.length));
    const past = active.length > 0 && `${which} ${verb} on at ${clock(Math.max(...active.map(([, { at }]) => at)))}. `;
    return html`<${Banner} label="Contact" tone="bad" headline=${headline}>${past}A stop from here may not get through: go and look.<//>`;
  }
  const isShown = page === "device" && [...view.lost.keys()].some((id) => pathOf(id) === rest);
  return isShown && html`<${Banner} label="Contact" tone="warn" headline="No contact with ${rest}.">Its bench does not answer, so its state is not known.<//>`;
}
