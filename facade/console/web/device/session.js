// The sessions of a device: one for as long as its page shows, and one for each command.

import { call, errorOf, failure, tell } from "../api.js";
import { facility } from "../facility.js";

/** A browser may run a hidden tab's timers only once a minute. */
const TTL_S = 150;
const HEARTBEAT_MS = 30_000;
const MIN_HEARTBEAT_MS = 250;
const BRIEF_TTL_S = 60;
/** A session for only this makes nobody responsible for R3 equipment. */
const SAFE_STATE = "x-cap.labfabric.safe_state.v1";

/** @type {Map<string, Session>} */
const held = new Map();
/** @type {Set<Session>} Those of the commands that are under way. */
const commanding = new Set();

export class Session {
  #holders = 0;
  #timer = 0;
  #wasLost = false;
  /** @type {Promise<string> | null} */
  #opening = null;
  /** @type {string | null} */
  #id = null;

  /** @param {Manifest} device */
  constructor(device) {
    this.device = device;
  }

  /**
   * The device's session, which opens with its first call. Each hold needs a release.
   * @param {Manifest} device
   */
  static hold(device) {
    const session = held.get(device.instance_id + device.device_id) ?? new Session(device);
    held.set(device.instance_id + device.device_id, session);
    session.#holders += 1;
    return session;
  }

  /**
   * A session for one command, to be ended with `leaveOn`. The page's would go on owning the
   * output, which would then go off when the computer sleeps. A watchdog is meant to do just that.
   * @param {Manifest} device
   */
  static forCommand(device) {
    const session = device.watchdog_ms ? Session.hold(device) : new Session(device);
    if (!device.watchdog_ms) commanding.add(session);
    return session;
  }

  /** Ends a command's session in order. It resolves to false if what the command set may not stay on. */
  async leaveOn() {
    if (!commanding.delete(this)) {
      this.release();
      return true;
    }
    const session_id = this.#id;
    this.#forget();
    if (!session_id) return false;
    const closed = await call("mhs.session.close", { session_id }, { keepalive: true }).catch(() => null);
    return closed !== null && !this.#wasLost && !closed["x-fabric"]?.unreachable?.length;
  }

  release() {
    this.#holders -= 1;
    if (this.#holders > 0) return;
    held.delete(this.device.instance_id + this.device.device_id);
    this.#opening?.then(() => this.close(), () => {});
  }

  /**
   * Takes the session's running work to its safe state. The next call opens another.
   * @param {string} [abandon] A reason to take its outputs there too.
   */
  close(abandon) {
    if (this.#id) tell("mhs.session.close", { session_id: this.#id, "x-fabric": { abandon } });
    this.#forget();
  }

  #forget() {
    clearInterval(this.#timer);
    this.#opening = this.#id = null;
  }

  async #open() {
    const { device_id, watchdog_ms = Infinity } = this.device;
    const { session_id } = await call("mhs.session.open", { device_ids: [device_id], ttl_s: TTL_S });
    let isBeating = false;
    const beat = async () => {
      if (isBeating) return;
      isBeating = true;
      // If the session is lost, the next call says so.
      await call("mhs.session.heartbeat", { session_id }).catch(() => {});
      isBeating = false;
    };
    this.#timer = setInterval(beat, Math.max(MIN_HEARTBEAT_MS, Math.min(HEARTBEAT_MS, watchdog_ms / 3)));
    return (this.#id = session_id);
  }

  /** @type {<M extends Method>(method: M, params: Params<M>, options?: import("../api.js").Options) => Promise<Result<M>>} */
  async call(method, params, options) {
    const opening = (this.#opening ??= this.#open());
    let isOpen = false;
    try {
      const session_id = await opening;
      isOpen = true;
      return await call(method, { session_id, ...params }, options);
    } catch (thrown) {
      const isLost = !isOpen || /^MHS\.SESSION\.(UNKNOWN|EXPIRED|MODE_MISMATCH)$/.test(errorOf(thrown).mhs_code);
      this.#wasLost ||= isLost;
      if (isLost && this.#opening === opening) this.close();
      throw thrown;
    }
  }
}

/**
 * Runs `work`, which makes a device safer, in a session of its own. Opening one takes a quorum, so
 * without that it borrows one that this token has open.
 * @type {<T>(device_id: string, work: (session_id: string) => Promise<T>) => Promise<T>}
 */
export async function inBriefSession(device_id, work) {
  if (!facility.value?.hasQuorum) {
    const { session_id } = await call("x-fabric.sessions.find", { device_id }, { lane: "urgent" });
    if (!session_id) throw failure("that needs a quorum", "Stop the device instead: a stop needs none.");
    return work(session_id);
  }
  const terms = { device_ids: [device_id], capabilities: [SAFE_STATE], ttl_s: BRIEF_TTL_S };
  const { session_id } = await call("mhs.session.open", terms, { lane: "urgent" });
  return work(session_id).finally(() => tell("mhs.session.close", { session_id }));
}

addEventListener("pagehide", () => {
  for (const session of [...held.values(), ...commanding]) session.close("the console's tab was closed");
});
