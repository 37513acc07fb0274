import { me } from "../account.js";
import { html } from "../html.js";
import { Notice } from "../widgets.js";
import { Grants } from "./grants.js";
import { Leases } from "./leases.js";
import { Tokens } from "./tokens.js";

export const Access = () => html`
  <h1>Access</h1>
  ${!me().isOperator && html`<${Notice} tone="note">Only an operator sees tokens and changes access. You see what concerns you.<//>`}
  <${Leases} />
  <${Grants} />
  ${me().isOperator && html`<${Tokens} />`}`;
