// What a page says where it knows less than it seems to.

import { blindSpots, useFacility } from "./facility.js";
import { html } from "./html.js";
import { clock } from "./text.js";
import { Badge, Notice } from "./widgets.js";

/** @param {{of: {isStale: boolean, at?: number}}} props What `useAnswer` gave. */
export const Freshness = ({ of: { isStale, at } }) => (isStale && at ? html`<${Badge} tone="warn">As it was at ${clock(at)}<//>` : null);

export const BlindSpots = () => blindSpots(useFacility()).map((text) => html`<${Notice} key=${text} tone="warn">${text}<//>`);
