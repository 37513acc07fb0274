// The official TypeScript client as a host that has no token: node oauth_host.mjs MEMBER_URL
// It prints a line of JSON whenever it needs a browser or has a result, and then reads a line.
import { createInterface } from "node:readline";

import { UnauthorizedError } from "@modelcontextprotocol/sdk/client/auth.js";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
/** @type {(message: object) => Promise<any>} */
async function tell(message) {
  console.log(JSON.stringify(message));
  const { value, done } = await lines.next();
  return done ? process.exit(0) : JSON.parse(value);
}

const held = {};
const authProvider = {
  redirectUrl: "http://127.0.0.1/callback",
  clientMetadata: {
    client_name: "interop",
    redirect_uris: ["http://127.0.0.1/callback"],
    grant_types: ["authorization_code", "refresh_token"],
    token_endpoint_auth_method: "none",
  },
  clientInformation: () => held.client,
  saveClientInformation: (client) => void (held.client = client),
  tokens: () => held.tokens,
  saveTokens: (tokens) => void (held.tokens = tokens),
  codeVerifier: () => held.verifier,
  saveCodeVerifier: (verifier) => void (held.verifier = verifier),
  redirectToAuthorization: async (url) => void (held.code = await tell({ open: url })),
};

const connection = () => new StreamableHTTPClientTransport(new URL("/mcp", process.argv[2]), { authProvider });
const [first, client] = [connection(), new Client({ name: "interop", version: "1" })];
await new Client({ name: "interop", version: "1" }).connect(first).catch((error) => {
  if (!(error instanceof UnauthorizedError)) throw error;
});
await first.finishAuth(held.code);
await client.connect(connection());

for (let result = null; ; ) {
  const call = await tell({ result, token: held.tokens.access_token, client: held.client.client_id });
  result = await client.callTool(call, undefined, { timeout: 120_000 });
}
