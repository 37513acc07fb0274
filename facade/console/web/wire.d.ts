// The console's names for the API's types, which are generated into methods.d.ts, and the shapes of
// what the API carries as plain JSON.

type Fields = Record<string, unknown>;

type Method = keyof Api.Methods;
/** Any call may carry the last two. */
type Params<M extends Method> = Api.Methods[M]["params"] & { session_id?: string; deadline_ms?: number };
type Result<M extends Method> = Api.Methods[M]["result"];

/** The console makes errors of its own, which lack some members. */
type WireError = Pick<Api.MhsError, "mhs_code" | "message"> & Partial<Api.MhsError>;

type Approval = Api.ApprovalView;
type Bench = Api.BenchStatus;
type Cluster = Api.ClusterStatus;
type Found = Api.SearchPage;
type Grant = Api.Grant;
type Hello = Api.Greeting;
type Lease = Api.LeaseView;
type Limit = Api.LimitRule;
type Link = Api.Link;
type Mode = Api.Mode;
type Output = Api.OutputStatus;
type Page = Api.Bundle;
type Plan = Api.PlanView;
type Principal = Api.Principal;
type Reading = Pick<Api.Reading, "state"> & Partial<Api.Reading>;
type Receipt = Api.Receipt;
type Safety = Api.SafetyStatus;
type Stop = Api.ActiveStop;
type Summary = Pick<Api.DeviceSummary, "device_id" | "display_name"> & { mode?: Mode };
type Running = Api.RunningOperation;
type OperatorNote = Api.OperatorNote;
type Token = Api.TokenView;
type Verdict = Api.GrantVerdict;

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

interface Binding extends Api.Binding {
  input_schema?: Schema;
  output_schema?: Schema;
  "x-mhs-effective-limits"?: {
    limits: Record<string, Limit | Limit[]>;
    cumulative: { path: string; window: string; limit: number; unit?: string }[];
    operator_required: string[];
    unlimited: string[];
    narrowed: string[];
  };
}

interface Resource extends Api.Resource { state_schema: Schema }

interface Manifest extends Api.Manifest { resources: Resource[]; capabilities: Binding[] }
