// `oidc-provider` on a free port of loopback, which it prints. Its own pages load fonts from the
// internet, so it has plainer ones. Tests steer it under /test/.
import { generateKeyPairSync, sign } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { json, text } from "node:stream/consumers";

import Provider from "oidc-provider";

const FACILITY_CLIENT = "labfabric";
/** Of the tokens that the facility's own client gets. Work must outlast them. */
const SHORT_LIFE_S = 6;

const newKey = () => generateKeyPairSync("rsa", { modulusLength: 2048 });
const keys = { first: newKey(), next: newKey() };
/** @type {Map<string, {groups: string[], refreshes: number, tokens: string[]}>} */
const accounts = new Map();
const switches = { hangs: false, publishesNext: false, hostTokenLifeS: 3600 };

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;

/** @type {(login: string) => object} */
const claimsOf = (login) => ({
  preferred_username: login,
  name: `Test ${login}`,
  groups: accounts.get(login)?.groups,
});
/** @type {(body: string) => string} */
const page = (body) => `<!doctype html><title>Provider</title><link rel="icon" href="data:,">${body}`;
/** @type {(context: {body: string}, form: string) => void} */
const showForm = (context, form) => void (context.body = page(form));

const provider = new Provider(issuer, {
  clients: [
    {
      client_id: FACILITY_CLIENT,
      client_secret: "the-client-secret",
      // A native client's address on loopback may have any port.
      application_type: "native",
      redirect_uris: ["http://127.0.0.1/"],
      grant_types: ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:device_code"],
    },
  ],
  jwks: { keys: [{ ...keys.first.privateKey.export({ format: "jwk" }), kid: "first" }] },
  cookies: { keys: ["for tests"] },
  claims: { openid: ["sub"], profile: ["name", "preferred_username", "groups"], email: ["email"] },
  pkce: { required: () => true },
  // It ends a sign-in whose refresh token is used twice.
  rotateRefreshToken: true,
  issueRefreshToken: (_, client, code) => client.clientId !== FACILITY_CLIENT || code.scopes.has("offline_access"),
  findAccount: (_, sub) =>
    accounts.has(sub) ? { accountId: sub, claims: () => ({ sub, ...claimsOf(sub) }) } : undefined,
  extraTokenClaims: (_, token) => claimsOf(token.accountId),
  ttl: {
    IdToken: (_context, _token, client) => (client.clientId === FACILITY_CLIENT ? SHORT_LIFE_S : 3600),
    AccessToken: (_, token) => (token.resourceServer ? switches.hostTokenLifeS : SHORT_LIFE_S),
    ...Object.fromEntries(["DeviceCode", "Grant", "Interaction", "RefreshToken", "Session"].map((it) => [it, 3600])),
  },
  renderError: (context, out) => showForm(context, `Failed: ${out.error}`),
  features: {
    devInteractions: { enabled: false },
    registration: { enabled: true },
    deviceFlow: { enabled: true, userCodeInputSource: showForm, userCodeConfirmSource: showForm, successSource: (context) => showForm(context, "Done") },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, audience) => ({ audience, scope: "profile", accessTokenFormat: "jwt" }),
    },
  },
});

provider.use(async (context, next) => {
  await next();
  if (context.oidc?.route === "device_authorization") context.body.interval = 1;
  if (context.oidc?.route === "jwks" && switches.publishesNext) {
    context.body = { keys: [...context.body.keys, { ...keys.next.publicKey.export({ format: "jwk" }), kid: "next" }] };
  }
});
provider.on("grant.success", ({ oidc, body }) => {
  const account = accounts.get(oidc.account?.accountId);
  if (!account) return;
  account.refreshes += Number(oidc.params.grant_type === "refresh_token");
  account.tokens.push(body.refresh_token);
});

/** Asks who it is, and consents to whatever is asked. */
async function interact(request, response) {
  const { prompt, params, session, grantId } = await provider.interactionDetails(request, response);
  if (prompt.name === "login" && request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    const buttons = `<button>Continue</button><button name="cancel" value="yes">Cancel</button>`;
    return response.end(page(`<form method="post"><label>Account <input name="login"></label>${buttons}</form>`));
  }
  if (prompt.name === "login") {
    const form = new URLSearchParams(await text(request));
    const result = form.has("cancel") ? { error: "access_denied" } : { login: { accountId: form.get("login") } };
    return provider.interactionFinished(request, response, result);
  }
  const grant = grantId
    ? await provider.Grant.find(grantId)
    : new provider.Grant({ accountId: session.accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  for (const [resource, scopes] of Object.entries(prompt.details.missingResourceScopes ?? {})) {
    grant.addResourceScope(resource, scopes.join(" "));
  }
  return provider.interactionFinished(request, response, { consent: { grantId: await grant.save() } });
}

const controls = {
  /** With null for `groups`, the account is deleted. */
  account({ login, groups }) {
    if (groups === null) accounts.delete(login);
    else if (groups) accounts.set(login, { refreshes: 0, tokens: [], ...accounts.get(login), groups });
    return accounts.get(login) ?? null;
  },
  set: (changes) => Object.assign(switches, changes),
  /** A token that the provider would never issue. */
  sign({ header, claims, key }) {
    const body = [header, claims].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
    return `${body}.${sign("sha256", Buffer.from(body), keys[key].privateKey).toString("base64url")}`;
  },
};

const serve = provider.callback();
const unanswered = new Set();
server.on("request", async (request, response) => {
  const [, area, name] = request.url.split("/");
  if (area === "test") {
    response.end(JSON.stringify(controls[name](await json(request))));
    if (!switches.hangs) unanswered.forEach((socket) => socket.destroy());
  } else if (switches.hangs) {
    unanswered.add(request.socket);
  } else {
    await (area === "interaction" ? interact(request, response) : serve(request, response));
  }
});
console.log(`issuer ${issuer}`);
