// Signing in with the facility's identity provider. A member does all the talking to the provider;
// the browser only goes there, and comes back with a code.

import { Failure, NO_ANSWER, currentToken, failure } from "./api.js";
import { isMemberInDoubt, member, recognise } from "./members.js";

const PATH = "/mhs/v1/sign-in";
const PATIENCE_MS = 60_000;
/** In this tab, while it is away at the provider. */
const BEGUN_KEY = "labfabric.begun";
/** The provider may still know whoever signed out here, so it must ask the next person who they are. */
const LEFT_KEY = "labfabric.left";
/** A pop-up hands its code to the page that opened it. */
const CHANNEL = "labfabric.returned";

/** @typedef {{url: string, state: string, verifier: string}} Begun */

const redirect_uri = `${location.origin}/`;

/** @type {(body: object, token?: string, patienceMs?: number) => Promise<any>} */
async function step(body, token, patienceMs = PATIENCE_MS) {
  const url = member.value.url;
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const signal = AbortSignal.timeout(patienceMs);
  const answer = await Promise.resolve(isMemberInDoubt() && recognise(url, signal))
    .then(() => fetch(url + PATH, { method: "POST", headers, body: JSON.stringify(body), signal, redirect: "error" }))
    .then((response) => response.json())
    .catch(() => ({ error: { data: { mhs_code: NO_ANSWER, message: `${new URL(url).host} did not answer` } } }));
  if (answer.error) throw new Failure(answer.error.data);
  return answer;
}

/** @returns {Promise<string | null>} The provider's host, if the facility has one. */
export const providerHost = () =>
  fetch(PATH)
    .then((response) => response.json())
    .then((provider) => new URL(provider.issuer).host)
    .catch(() => null);

/** Leaves the page for the provider's. */
export async function beginSignIn() {
  /** @type {Begun} */
  const begun = await step({ step: "authorize", redirect_uri, fresh: localStorage.getItem(LEFT_KEY) !== null });
  sessionStorage.setItem(BEGUN_KEY, JSON.stringify({ ...begun, page: location.hash }));
  location.assign(begun.url);
}

/** @type {(begun: Begun, query: URLSearchParams, token?: string) => Promise<string>} */
async function redeem({ verifier }, query, token) {
  const code = query.get("code");
  if (code === null) throw failure(`the identity provider refused: ${query.get("error_description") ?? query.get("error")}`);
  return (await step({ step: "redeem", redirect_uri, code, verifier }, token)).token;
}

/** @returns {Promise<string | null>} The new token, if this page is the way back from the provider. */
export async function finishSignIn() {
  const query = new URLSearchParams(location.search);
  if (!query.has("state")) return null;
  const begun = JSON.parse(sessionStorage.getItem(BEGUN_KEY) ?? "null");
  const isOwn = begun?.state === query.get("state");
  history.replaceState(null, "", location.pathname + (isOwn ? begun.page : ""));
  if (!isOwn) {
    new BroadcastChannel(CHANNEL).postMessage(query.toString());
    close();
    throw failure("that sign-in did not begin in this tab", "Sign in again.");
  }
  sessionStorage.removeItem(BEGUN_KEY);
  const token = await redeem(begun, query);
  localStorage.removeItem(LEFT_KEY);
  return token;
}

/** @type {(popUp: Window, state: string) => Promise<URLSearchParams>} */
function awaitReturn(popUp, state) {
  const channel = new BroadcastChannel(CHANNEL);
  let timer = 0;
  /** @type {Promise<URLSearchParams>} */
  const returned = new Promise((resolve, reject) => {
    channel.onmessage = ({ data }) => {
      const query = new URLSearchParams(data);
      if (query.get("state") === state) resolve(query);
    };
    // A provider's page may cut the tie to this one, and then only seems closed. So the person must
    // also be back here, and for two looks, since a pop-up closes just after it has sent its code.
    let looks = 0;
    timer = setInterval(() => {
      looks = popUp.closed && document.hasFocus() ? looks + 1 : 0;
      if (looks > 2) reject(failure("the sign-in window was closed"));
    }, 1000);
  });
  return returned.finally(() => (clearInterval(timer), channel.close()));
}

/** Has the person prove anew who they are, in a pop-up. The page, the token and its sessions stay. */
export async function signInAgain() {
  const popUp = open("", "_blank", "popup,width=520,height=680");
  if (!popUp) throw failure("the browser blocked the sign-in window", "Allow pop-ups for this page.");
  try {
    /** @type {Begun} */
    const begun = await step({ step: "authorize", redirect_uri, fresh: true });
    popUp.location.assign(begun.url);
    const token = await redeem(begun, await awaitReturn(popUp, begun.state), currentToken());
    if (token === currentToken()) return;
    await step({ step: "sign_out" }, token);
    throw failure("somebody else signed in", "Sign in as the person whose page this is, or sign out first.");
  } finally {
    popUp.close();
  }
}

/** Has the facility refuse this sign-in's token from now on. The page forgets it in any case. */
export async function leaveProvider() {
  localStorage.setItem(LEFT_KEY, "");
  await step({ step: "sign_out" }, currentToken(), 5000).catch(() => {});
}
