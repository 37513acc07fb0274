// Which member the page talks to. The token goes only to the page's own origin and to addresses that
// the facility lists for its members, and only once the address has answered as this facility.

import { Store } from "./store.js";

const PROBE_MS = 3000;

/** @typedef {{name: string, url: string}} Member */

/** The member that served the page has no name here: a proxy may stand for any. */
export const member = new Store(/** @type {Member} */ ({ name: "", url: location.origin }));

let known = { facility: "", members: /** @type {Api.MemberStatus[]} */ ([]) };
let isInDoubt = false;
let departure = new AbortController();

/** @type {(facility: string, members: Api.MemberStatus[]) => void} */
export function learnMembers(facility, members) {
  known = { facility, members };
  isInDoubt = false;
}

/** The present member has gone quiet, and something else may have its address by now. */
export const doubtMember = () => void (isInDoubt = true);
export const isMemberInDoubt = () => isInDoubt;

/** Ends the calls that still wait for the present member, if the page gives that member up. */
export const untilGivenUp = () => departure.signal;

/** @type {(url: string, path: string, signal?: AbortSignal) => Promise<Response>} It carries no token. */
const probe = (url, path, signal = AbortSignal.timeout(PROBE_MS)) => fetch(url + path, { redirect: "error", signal });

/**
 * Fails unless the address answers as this facility.
 * @param {string} url
 * @param {AbortSignal} [signal] That of the call which waits for this. A slow member is still a member.
 */
export async function recognise(url, signal) {
  const { endpoint_id } = await (await probe(url, "/.well-known/mhs.json", signal)).json();
  if (endpoint_id.split("/")[2] !== known.facility) throw new Error(`${url} is another facility's`);
  return url;
}

const isLoopback = (/** @type {string} */ host) => host === "localhost" || host === "[::1]" || /^127(\.\d+){3}$/.test(host);

/** To a browser on another machine, a member's loopback address would be that machine's own. */
function isInReach(/** @type {string} */ url) {
  const { protocol, hostname } = new URL(url);
  return protocol === location.protocol && (!isLoopback(hostname) || (isLoopback(location.hostname) && isSpeltAsOurs(hostname)));
}

/** A member has both `localhost` and a number, and a certificate may name only the one in use. */
const isSpeltAsOurs = (/** @type {string} */ host) => (host === "localhost") === (location.hostname === "localhost");

/** @type {(signal?: AbortSignal) => Promise<Member>[]} Each of the other members, once one of its addresses has been recognised. */
export function otherMembers(signal) {
  const others = known.members.filter(({ urls }) => !urls.includes(member.value.url));
  return others.map(async ({ name, urls }) => ({ name, url: await Promise.any(urls.filter(isInReach).map((url) => recognise(url, signal))) }));
}

const hasQuorum = (/** @type {string} */ url) => probe(url, "/readyz").then((response) => response.ok, () => false);

/**
 * Moves to a member that has a quorum, or, from one that does not answer, to any that does.
 * @param {() => boolean} isAnswering Whether the present member is.
 * @returns {Promise<boolean>} Whether it moved.
 */
export async function failOver(isAnswering) {
  const wasAnswering = isAnswering();
  if (wasAnswering && (await hasQuorum(member.value.url))) return false;
  const others = otherMembers();
  const withQuorum = others.map(async (other) => ((await hasQuorum((await other).url)) ? other : Promise.reject()));
  const better = await Promise.any(withQuorum).catch(() => (wasAnswering ? null : Promise.any(others).catch(() => null)));
  if (!better || isAnswering() !== wasAnswering) return false;
  if (!wasAnswering) {
    departure.abort();
    departure = new AbortController();
  }
  isInDoubt = false;
  member.set(better);
  return true;
}

/** Loads the console anew. The member that served it may be gone, so it comes from the present one. */
export function loadAnew() {
  if (member.value.url === location.origin) location.reload();
  else location.assign(`${member.value.url}/`);
}
