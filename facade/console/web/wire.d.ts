// The parts of the API's answers that the console reads. docs/api.md has the whole.

type Fields = Record<string, unknown>;
type Mode = "hardware" | "simulated" | "hybrid" | "replay";
type Principal = { id: string; kind: string };
type Tag = { by: string; at: string; reason: string };

interface WireError { mhs_code: string; message: string; retryable?: boolean; remediation?: string; details?: Fields }

interface Hello {
  endpoint_id: string;
  time: { now: string };
  "x-fabric": { member: string; principal: Principal };
}

interface Bench { name: string; online: boolean; linked: boolean; devices: string[]; fork?: { reason: string } }

interface Cluster {
  leader: string | null;
  controls: { name: string; online: boolean; voter: boolean }[];
  benches: Bench[];
}

interface Summary { device_id: string; display_name: string; mode: Mode }

interface Stop { reason: string; engaged_by: string; engaged_at: string }

interface Output {
  state: "owned" | "left_on" | "abandoned" | "switching_off" | "unowned";
  since: string;
  principal?: string;
  is_plan: boolean;
  remaining_ms?: number;
}

interface Safety {
  device_id: string;
  mode: Mode;
  armed: boolean;
  estop: { engaged: boolean; confirmed: boolean; epoch: number; stops: Stop[]; escapes: number };
  output: Output | null;
  last_cut: { at: string; cause: string; principal: string; unconfirmed?: boolean } | null;
  interlocks: { id: string; state: "closed" | "open" | "unknown" }[];
  cumulative: { capability_id: string; path: string; window: string; used: number }[];
  unsettled: string[];
  arming?: (Tag & { armed: boolean }) | null;
  lockouts?: Tag[];
  lease: { principal: string } | null;
  unreachable: boolean;
  calibration_overdue: string | null;
}

interface Schema {
  type?: string | string[];
  description?: string;
  properties?: Record<string, Schema>;
  required?: string[];
  enum?: unknown[];
  default?: unknown;
  readOnly?: boolean;
  "x-mhs-unit"?: string;
}

interface Limit { min?: number | number[]; max?: number | number[]; allowed?: unknown[]; unit?: string; reason?: string; source?: string }

interface Binding {
  capability_id: string;
  resource: string;
  title?: string;
  input_schema?: Schema;
  output_schema?: Schema;
  semantics?: { summary?: string; hazards?: string[] };
  constraints?: { long_running?: boolean; cancellable?: boolean };
  "x-fabric"?: {
    slew?: Record<string, { max_change: number; per_ms: number }>;
    rates?: { max_calls: number; per_ms: number; when_set?: string }[];
    preconditions?: { description: string; when_set?: string }[];
  };
  "x-mhs-effective-limits"?: {
    limits: Record<string, Limit | Limit[]>;
    cumulative: { path: string; window: string; limit: number; unit?: string }[];
    operator_required: string[];
    unlimited: string[];
    narrowed: string[];
  };
}

interface Resource { resource_id: string; title?: string; state_schema: Schema; state?: Fields }

interface Manifest extends Summary {
  instance_id: string;
  profile: { summary: string; operating_notes?: string[] };
  resources: Resource[];
  capabilities: Binding[];
  safety: {
    risk_class: string;
    interlocks?: { id: string; description: string }[];
    estop: { physical_ref?: string; native?: string };
    safe_state: { description: string; achieved_by?: string[] };
  };
  fidelity?: { engine: string; fidelity_level: string; gaps: string[] };
  watchdog_ms?: number;
}

interface Reading { state: Fields; "x-fabric"?: { readings: Record<string, { quality: string }> } }

interface Verdict { capability_id: string; decision: "allow" | "require_approval" | "deny"; because: string }

interface Link { seq: number; prev_digest: string; digest: string }

interface Receipt {
  receipt_id: string;
  command_id: string;
  operation_id?: string;
  device_id: string;
  capability_id: string;
  resource_ids?: string[];
  status: string;
  mode: Mode;
  principal?: Principal;
  approvals?: { principal: string }[];
  accepted_at: string;
  ended_at?: string;
  output?: Fields;
  error?: WireError;
  cancellation?: { requested_by: string; reason: string; safe_state_achieved: boolean };
  progress?: { percent?: number; message?: string };
  evidence?: Link;
  "x-vendor"?: {
    fabric?: {
      input?: Fields;
      labels?: Record<string, string>;
      bench?: string;
      verification?: string;
      trace_id?: string;
      clock_unsynchronised?: boolean;
    };
    reconciles?: { receipt_id: string };
    estop?: { devices: { device_id: string; safe_state_achieved: boolean }[] };
  };
}

interface Found { receipts: Receipt[]; cursor: string | null; first_seq: number; pending?: string[]; stale?: boolean; restricted?: boolean }

interface Page {
  receipts: Receipt[];
  head_digest: string;
  truncation: { first_retained_seq: number } | null;
  "x-fabric": { more: boolean; pending: string[] };
}

interface Approval {
  approval_id: string;
  requested_at: string;
  expires_at: string;
  approved_by: { by: string }[];
  principal: string;
  device_id: string;
  capability_id: string;
  resource: string | null;
  input: Fields;
  summary: string;
  hazards: string[];
  mode: Mode;
  risk_class: string;
  approvers: number;
}

interface Plan {
  plan_id: string;
  name: string;
  revision: string;
  principal: string;
  state: string;
  steps_done: number;
  steps_total: number;
  paused: Tag | null;
  question: { number: number; step: string; kind: "failed" | "unknown" } | null;
  steps?: { name: string; state: string; undo?: boolean; device_id?: string; error?: WireError }[];
}

interface Lease { lease: string; principal: string; device_ids: string[]; expires_at: string }

interface Grant { id: string; principal: string; device: string; capability: string; ops: string[]; effect: string; approvers?: number }

interface Token { token_id: string; principal: Principal; scopes?: string[]; expires_at?: string | null; revoked_at?: string | null }
