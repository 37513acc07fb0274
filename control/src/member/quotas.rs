//! The methods for runaway controls and their overrides.

use std::collections::BTreeMap;

use fabric_access::quota::{DEFAULT_MAX_PRIORITY, Limit, Notice, Override, Quota, Threshold};
use fabric_control_core::state::AccessChange;
use fabric_facade::{Endpoint, Errand, invalid_param};
use fabric_schemas::glob::glob;
use fabric_schemas::principal::{Principal, check_pattern};
use fabric_schemas::reason::Reason;
use fabric_schemas::{Code, CommandId, DeviceId, MhsError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Answer, Member, answer, lifetime};

const LIMITS_SET: &str = "x-cap.labfabric.limits_set.v1";
const LIMITS_CLEARED: &str = "x-cap.labfabric.limits_cleared.v1";
const OVERRIDE_ISSUED: &str = "x-cap.labfabric.override_issued.v1";

const DEFAULT_OVERRIDE_TTL_S: u64 = 300;
const MAX_OVERRIDE_TTL_S: u64 = 3600;

fn check_principal(pattern: &str) -> Result<(), MhsError> {
    check_pattern(pattern).map_err(|why| invalid_param("principal", &why))
}

impl Member {
    /// Raises an alert if the principal has just come to hold more than the soft threshold.
    pub(super) fn watch_soft(&self, by: &Principal, limit: Limit, held: usize) {
        let soft = self
            .cluster
            .state()
            .access
            .quota(&by.id)
            .threshold(limit)
            .soft;
        if held > soft as usize {
            self.note(by, Notice::Alert { limit, soft });
        }
    }

    pub(super) fn list_limits(&self, errand: &Errand<'_>) -> Answer {
        let (access, by) = (self.cluster.state().access, &errand.caller.principal);
        let rules =
            (access.quotas.iter()).filter(|(pattern, _)| by.is_operator() || glob(pattern, &by.id));
        let defaults = Limit::ALL.map(|limit| (limit, limit.default_threshold()));
        answer(json!({
            "defaults": BTreeMap::from(defaults),
            "default_max_priority": DEFAULT_MAX_PRIORITY,
            "rules": BTreeMap::from_iter(rules),
        }))
    }

    pub(super) async fn set_limits(&self, errand: &Errand<'_>) -> Answer {
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            principal: String,
            #[serde(default)]
            thresholds: BTreeMap<Limit, Threshold>,
            weight: Option<u32>,
            max_priority: Option<u8>,
            reason: Option<Reason>,
        }
        let params: Params = errand.params()?;
        check_principal(&params.principal)?;
        let quota = Quota {
            thresholds: params.thresholds.clone(),
            weight: params.weight,
            max_priority: params.max_priority,
        };
        (quota.check()).map_err(|why| MhsError::new(Code::InvalidParams, why))?;
        if quota == Quota::default() {
            return Err(invalid_param(
                "thresholds",
                "give a threshold, a `weight` or a `max_priority` to set",
            ));
        }
        let change = AccessChange::SetQuota(params.principal.clone(), quota);
        self.change_access(errand, change, LIMITS_SET, &params)
            .await?;
        self.list_limits(errand)
    }

    pub(super) async fn clear_limits(&self, errand: &Errand<'_>) -> Answer {
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            principal: String,
            reason: Option<Reason>,
        }
        let params: Params = errand.params()?;
        check_principal(&params.principal)?;
        let change = AccessChange::ClearQuota(params.principal.clone());
        self.change_access(errand, change, LIMITS_CLEARED, &params)
            .await?;
        self.list_limits(errand)
    }

    pub(super) async fn issue_override(&self, errand: &Errand<'_>) -> Answer {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            principal: String,
            limit: Limit,
            device_id: DeviceId,
            command_id: CommandId,
            reason: Reason,
            ttl_s: Option<u64>,
        }
        let params: Params = errand.params()?;
        let tokens = &self.cluster.state().access.tokens;
        if !tokens
            .values()
            .any(|token| token.principal.id == params.principal)
        {
            return Err(invalid_param(
                "principal",
                "no token has been issued under this id",
            ));
        }
        if !params.limit.bears_on_commands() {
            let cause = "a command meets only request_rate, operations and refusals";
            return Err(invalid_param("limit", cause));
        }
        self.instance_of(&params.device_id)?;
        let ttl = lifetime(
            params.ttl_s.unwrap_or(DEFAULT_OVERRIDE_TTL_S),
            MAX_OVERRIDE_TTL_S,
        )?;
        let issued = Override {
            principal: params.principal,
            limit: params.limit,
            device_id: params.device_id,
            command_id: params.command_id,
            reason: params.reason,
            issued_by: errand.caller.principal.id.clone(),
            expires_at: self.cluster.now().plus(ttl),
        };
        let change = AccessChange::Override(issued.clone());
        self.change_access(errand, change, OVERRIDE_ISSUED, &issued)
            .await?;
        answer(issued)
    }

    pub(super) fn list_overrides(&self, errand: &Errand<'_>) -> Answer {
        let (access, by, now) = (
            self.cluster.state().access,
            &errand.caller.principal,
            self.cluster.now(),
        );
        let live = access.overrides.iter().filter(|it| it.expires_at > now);
        let overrides: Vec<_> = live
            .filter(|it| by.is_operator() || it.principal == by.id)
            .collect();
        answer(json!({ "overrides": overrides }))
    }
}
