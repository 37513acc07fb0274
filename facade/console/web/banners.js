// What a person must see on any page, however far it is scrolled.

import { useNow } from "./asking.js";
import { facility, link, memberName, useIsLive } from "./facility.js";
import { html } from "./html.js";
import { route } from "./route.js";
import { clock, duration, listed, pathOf } from "./text.js";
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
      <${Banner} label="Link" tone="warn" headline="No quorum.">
        ${memberName()} knows no leader. Readings and stops still work; commands, resets and decisions do not. The inbox and the record may be behind.
      <//>`;
  }
  // The age is kept from screen readers, which would read the alert again every second.
  const age = view && html`This page shows the facility as it was at ${clock(view.at)}<span aria-hidden="true">, ${duration(now - view.at)} ago</span>.`;
  return html`
    <${Banner} label="Link" tone=${error ? "bad" : "warn"} headline=${error ? `Link down: ${error.message}.` : `Stale: ${memberName()} is not answering.`}>
      ${age} No other member has been reached, so the stop button may not get through: use the physical stops.
    <//>`;
}

/** About devices that were on or at work when their bench went quiet, and about the one whose page this is. */
export function ContactBanner() {
  const [view, { page, rest }, isLive] = [facility.use(), route.use(), useIsLive()];
  if (!view || !isLive) return null;
  const active = [...view.lost].filter(([, { status }]) => status.output || status.running?.length);
  const shown = [...view.devices.keys()].filter((id) => page === "device" && pathOf(id) === rest && !view.safety.has(id));
  const ids = [...new Set([...active.map(([id]) => id), ...shown])];
  if (!ids.length) return null;
  const [at, verb] = [Math.max(...active.map(([, { at }]) => at)), active.length > 1 ? "were" : "was"];
  const detail = active.length
    ? `${listed(active.map(([id]) => pathOf(id)))} ${verb} on at ${clock(at)}, and may still be. A stop from here may not get through: go and look.`
    : "Its bench does not answer, so its state is not known.";
  return html`<${Banner} label="Contact" tone=${active.length ? "bad" : "warn"} headline="No contact with ${listed(ids.map(pathOf), 2)}.">${detail}<//>`;
}
