import { signIn } from "./account.js";
import { Field, Form } from "./forms.js";
import { html } from "./html.js";
import { beginSignIn, providerHost } from "./provider.js";
import { useEffect, useState } from "./vendor/hooks.js";
import { Problem } from "./widgets.js";

export const NotCertified = () => html`
  <p class="aside">
    <code>MHS.SAFETY.NOT_CERTIFIED</code> Limits and stops here are software. They do not replace a physical emergency stop.
  </p>`;

/** @param {{why: WireError | null}} props Why the last token does not serve. */
export function SignIn({ why }) {
  const [earlier, setEarlier] = useState(why);
  const [host, setHost] = useState(/** @type {string | null} */ (null));
  useEffect(() => void providerHost().then(setHost), []);
  function leave() {
    setEarlier(null);
    return beginSignIn();
  }
  /** @param {import("./forms.js").Entries} entries */
  function send({ token }) {
    setEarlier(null);
    return signIn(token.trim());
  }
  return html`
    <main class="sign-in">
      <div class="card">
        <h1><img src="/console/icon.svg" alt="" />Labfabric</h1>
        ${host && html`
          <${Form} label="Single sign-on" onSend=${leave}>
            <button class="primary">Sign in with ${host}</button>
            <p class="aside">Or use a token, which also works while ${host} is down.</p>
          <//>`}
        <${Form} label="Sign in" onSend=${send}>
          <${Field} label="Token" name="token" type="password" required autofocus
            hint="An operator issues tokens. A new facility's folder has one in operator.token." />
          <button class=${host ? "" : "primary"}>Sign in</button>
        <//>
        <${Problem} error=${earlier} />
      </div>
      <${NotCertified} />
    </main>`;
}
