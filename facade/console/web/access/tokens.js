import { facilityTime, me } from "../account.js";
import { Confirm, Field, Form, Reason } from "../forms.js";
import { Freshness } from "../freshness.js";
import { html } from "../html.js";
import { words } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Badge, Card, Notice, Problem, Table, Time } from "../widgets.js";
import { tellOfPending, useList } from "./list.js";

const KINDS = ["agent", "service", "human", "operator"];
const LIFETIMES = [["43200", "12 hours"], ["604800", "7 days"], ["2592000", "30 days"], ["31536000", "1 year"], ["", "Until it is revoked"]];

/** @param {Token} token */
function endOf({ revoked_at, expires_at }) {
  if (revoked_at) return { word: "Revoked", at: revoked_at };
  return expires_at && Date.parse(expires_at) <= facilityTime() ? { word: "Expired", at: expires_at } : null;
}

export function Tokens() {
  const { entries, asked, change } = useList("tokens");
  const [issued, setIssued] = useState(/** @type {(Principal & Api.CreatedToken) | null} */ (null));

  /** @type {(entries: import("../forms.js").Entries, form: HTMLFormElement) => Promise<void>} */
  async function issue({ id, kind, ttl, scopes, reason }, form) {
    const terms = { ttl_s: ttl ? Number(ttl) : null, scopes: scopes.match(/[^\s,]+/g), reason: reason || null };
    setIssued({ id, kind, ...(await change("create", { principal: { id, kind }, ...terms })) });
    form.reset();
  }

  /** @type {(token_id: string, reason: string | null) => Promise<void>} */
  async function revoke(token_id, reason) {
    /** @type {Api.RevokedToken} */
    const { principal, pending } = await change("revoke", { token_id, reason });
    tellOfPending(`the token of ${principal} was revoked`, pending);
  }

  /** @type {Token[] | undefined} */
  const tokens = entries && [...entries].sort((a, b) => Number(Boolean(endOf(a))) - Number(Boolean(endOf(b))));
  const rows = tokens?.map((token) => {
    const [{ token_id, principal, scopes, expires_at }, end] = [token, endOf(token)];
    const own = principal.id === me().id ? " It may be the one that you are signed in with." : "";
    const cells = [
      html`${principal.id}<p class="aside"><code>${token_id}</code></p>`,
      principal.kind,
      scopes?.join(", ") || "All that is granted",
      html`<${Badge} tone=${end ? "unknown" : "good"}>${end?.word ?? "Valid"}<//>`,
      end || expires_at ? html`<${Time} at=${end?.at ?? expires_at} />` : token.signed_out ? "Signed out" : token.groups ? "With its sign-in" : "Never",
      !end && html`<${Confirm} verb="Revoke" subject="the token of ${principal.id}"
        warning="Its sessions end, with their work, leases and permits.${own}"
        onConfirm=${(/** @type {string | null} */ reason) => revoke(token_id, reason)} />`,
    ];
    return { key: token_id, cells };
  });
  return html`
    <${Card} title="Tokens" aside=${html`<${Freshness} of=${asked} />`}>
      <${Problem} error=${asked.error} />
      <${Table} columns=${["Principal", "Kind", "Scopes", "State", "Ends", ""]} rows=${rows} empty="There is none." />
      <details class="action">
        <summary>Issue a token</summary>
        <${Form} label="Issue a token" onSend=${issue}>
          <div class="fields">
            <${Field} name="id" label="Principal" required hint="Such as agent:screening" />
            <${Field} name="kind" label="Kind" options=${KINDS.map((kind) => [kind, words(kind)])} />
            <${Field} name="ttl" label="Valid for" options=${LIFETIMES} />
            <${Field} name="scopes" label="Scopes (optional)" hint="Such as read, write:b1/*" />
            <${Reason} />
          </div>
          <div class="buttons"><button class="primary">Issue token</button></div>
          ${issued && !tokens?.some((it) => it.token_id === issued.token_id && endOf(it)) && html`<${Notice} tone="good">
            <p><strong>Copy the token of ${issued.id} now.</strong> Its kind is ${issued.kind}. It is not shown again. A new principal also needs a grant.</p>
            <p><code class="secret">${issued.token}</code></p>
            <button type="button" class="small" onClick=${() => setIssued(null)}>Hide it</button>
          <//>`}
        <//>
      </details>
    <//>`;
}
