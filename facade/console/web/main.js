import { account, resume, signOut, takeLinkToken } from "./account.js";
import { refusedToken } from "./api.js";
import { html } from "./html.js";
import { followAddress } from "./route.js";
import { Shell } from "./shell.js";
import { SignIn } from "./sign-in.js";
import { useEffect } from "./vendor/hooks.js";
import { render } from "./vendor/preact.js";

/** @param {{why: WireError | null}} props */
function Console({ why }) {
  const [person, refusal] = [account.use(), refusedToken.use()];
  useEffect(() => {
    if (person && refusal) signOut(refusal);
  }, [Boolean(person && refusal)]);
  return person ? html`<${Shell} />` : html`<${SignIn} why=${why} />`;
}

takeLinkToken();
addEventListener("hashchange", () => (takeLinkToken() ? location.reload() : followAddress()));

const why = await resume();
followAddress();
document.getElementById("loading")?.remove();
render(html`<${Console} why=${why} />`, document.body);
