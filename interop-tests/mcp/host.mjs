// The official TypeScript client as a host: node host.mjs stdio|http MEMBER_URL
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [transport, url] = process.argv.slice(2);
const { LABFABRIC, MHS_TOKEN } = process.env;
const DOSE = "mhs__b1_pump__actuation_pump";
const QUICK = { volume: 5, flow_rate: 1000, direction: "forward" };
// It differs by transport, so that one run does not repeat the call that the other cancelled.
const SLOW = { volume: 100 + transport.length, flow_rate: 1, direction: "forward", deadline_ms: 600_000 };

async function connect() {
  const client = new Client({ name: "interop", version: "1" });
  const headers = { Authorization: `Bearer ${MHS_TOKEN}` };
  await client.connect(
    transport === "stdio"
      ? new StdioClientTransport({ command: LABFABRIC, args: ["mcp", "-e", url, "--devices", "*/pump"], env: { MHS_TOKEN } })
      : new StreamableHTTPClientTransport(new URL("/mcp?devices=*/pump", url), { requestInit: { headers } }),
  );
  return client;
}

const call = (client, name, args, options) =>
  client.callTool({ name, arguments: args }, undefined, { timeout: 120_000, ...options });

async function use(client, name, args, options) {
  const result = await call(client, name, args, options);
  assert.equal(result.isError, false, result.content[0].text);
  return result.structuredContent;
}

/** Starts a dose that would take 100 s, and returns once it has reported progress twice. */
async function startDose(client, name, signal) {
  const seen = [];
  let outcome;
  await new Promise((enough, failed) => {
    const onprogress = (update) => seen.push(update) === 2 && enough();
    outcome = call(client, name, SLOW, { onprogress, signal });
    outcome.then((early) => failed(new Error(JSON.stringify(early))), failed);
  });
  assert.ok(seen[0].progress < seen[1].progress && seen[1].total === 100);
  return { outcome };
}

const [host, other] = [await connect(), await connect()];
const pump = async (device_id) => (await use(host, "mhs__read", { device_id })).state;

// Listing also makes the client hold every later result to its tool's output schema.
assert.equal(host.getServerVersion().name, "mhs-mcp:mhs://demo");
assert.ok((await host.listTools()).tools.some((tool) => tool.name === DOSE));
await host.ping();
const { contents } = await host.readResource({ uri: "mhs://demo/devices/b1/pump/resources/pump" });
assert.deepEqual(JSON.parse(contents[0].text).state, await pump("b1/pump"));

assert.equal((await use(host, DOSE, QUICK)).receipt.status, "completed");
const refusal = await call(host, DOSE, { ...QUICK, volume: 5000 });
assert.ok(refusal.isError && refusal.content[0].text.startsWith("Nothing was done."));
const refused = refusal.structuredContent.receipt;
assert.deepEqual([refused.status, refused.error.mhs_code], ["rejected", "MHS.SAFETY.ENVELOPE_VIOLATION"]);
const malformed = await call(host, DOSE, { volume: "much" });
assert.ok(malformed.isError && malformed.content[0].text.startsWith("MHS.CAPABILITY.INPUT_INVALID"));

// Two new hosts with one token give their doses the same request id. Only one of them cancels.
const [quitter, abort] = [await connect(), new AbortController()];
const cancelled = await startDose(quitter, DOSE, abort.signal);
const stopped = await startDose(other, "mhs__b2_pump__actuation_pump");
abort.abort();
await assert.rejects(cancelled.outcome);
while ((await pump("b1/pump")).running) await sleep(50);
assert.equal((await pump("b2/pump")).running, true);
const repeated = await call(quitter, DOSE, SLOW);
assert.ok(repeated.isError && repeated.content[0].text.startsWith("Nothing was done now."));

const stop = await use(other, "mhs__estop", { device_id: "b2/pump", reason: "a leak" });
assert.equal(stop.receipt.status, "completed");
assert.equal((await stopped.outcome).structuredContent.receipt.status, "cancelled");

await Promise.all([host, other, quitter].map((client) => client.close()));
