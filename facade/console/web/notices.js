// What came of a person's own acts. A notice has its time and speaks of the past, so it stays true,
// and it outlasts the card that the act began in.

import { html } from "./html.js";
import { route } from "./route.js";
import { Store } from "./store.js";
import { clock } from "./text.js";
import { Dismiss, Notice } from "./widgets.js";

const GOOD_NEWS_MS = 10_000;
const MOST = 20;

/** @typedef {{key: number, at: number, tone: import("./widgets.js").Tone, content: import("./html.js").Content}} News */
const notices = new Store(/** @type {News[]} */ ([]));
let announced = 0;

const lasts = (/** @type {News} */ { tone }) => tone !== "good" && tone !== "note";
const dismiss = (/** @type {News} */ news) => notices.set(notices.value.filter((it) => it !== news));

/**
 * Good news goes by itself. Any other stays until it is dismissed, or withdrawn with the function that this returns.
 * @type {(tone: News["tone"], content: News["content"]) => () => void}
 */
export function announce(tone, content) {
  const news = { key: ++announced, at: Date.now(), tone, content };
  notices.set([news, ...notices.value].slice(0, MOST));
  if (!lasts(news)) setTimeout(() => dismiss(news), GOOD_NEWS_MS);
  return () => dismiss(news);
}

route.watch(() => notices.set(notices.value.filter(lasts)));

export const Notices = () => html`
  <section class="notices" aria-label="Notices">
    ${notices.use().map((news) => html`
      <${Notice} key=${news.key} tone=${news.tone}>
        <${Dismiss} onClick=${() => dismiss(news)} />
        <div>${news.content}</div>
        <time class="aside">${clock(news.at)}</time>
      <//>`)}
  </section>`;
