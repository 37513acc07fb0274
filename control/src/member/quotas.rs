//! The methods for runaway controls and their overrides.

use std::sync::Arc;

use fabric_access::quota::{DEFAULT_MAX_PRIORITY, Limit, Override, Quota};
use fabric_control_core::state::{AccessChange, Change};
use fabric_control_methods::lifetime::lifetime;
use fabric_facade::methods::{
    ClearLimits, IssueOverride, LimitList, ListLimits, ListOverrides, OverrideList, SetLimits,
};
use fabric_facade::{AdminRequest, Handler, invalid_param};
use fabric_schemas::glob::glob;
use fabric_schemas::principal::{Principal, check_pattern};
use fabric_schemas::{Code, MhsError};

use super::recorder::Recorder;
use crate::cluster::Cluster;

const LIMITS_SET: &str = "x-cap.labfabric.limits_set.v1";
const LIMITS_CLEARED: &str = "x-cap.labfabric.limits_cleared.v1";
const OVERRIDE_ISSUED: &str = "x-cap.labfabric.override_issued.v1";

const DEFAULT_OVERRIDE_TTL_S: u64 = 300;
const MAX_OVERRIDE_TTL_S: u64 = 3600;

fn check_principal(pattern: &str) -> Result<(), MhsError> {
    check_pattern(pattern).map_err(|why| invalid_param("principal", &why))
}

pub struct Quotas {
    cluster: Arc<Cluster>,
    recorder: Recorder,
}

impl Quotas {
    pub fn new(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
        }
    }

    /// An operator sees every rule, and anyone else those that name them.
    fn limits_for(&self, by: &Principal) -> LimitList {
        let access = self.cluster.state().access;
        let rules =
            (access.quotas.iter()).filter(|(pattern, _)| by.is_operator() || glob(pattern, &by.id));
        let defaults = Limit::ALL.map(|limit| (limit, limit.default_threshold()));
        LimitList {
            defaults: defaults.into(),
            default_max_priority: DEFAULT_MAX_PRIORITY,
            rules: rules
                .map(|(pattern, quota)| (pattern.clone(), quota.clone()))
                .collect(),
        }
    }
}

impl Handler<ListLimits> for Quotas {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        _: ListLimits,
    ) -> Result<LimitList, MhsError> {
        Ok(self.limits_for(&request.caller.principal))
    }
}

impl Handler<SetLimits> for Quotas {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: SetLimits,
    ) -> Result<LimitList, MhsError> {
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
        self.recorder
            .record(
                &request.caller.principal,
                Change::Access(change),
                LIMITS_SET,
                &params,
            )
            .await?;
        Ok(self.limits_for(&request.caller.principal))
    }
}

impl Handler<ClearLimits> for Quotas {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: ClearLimits,
    ) -> Result<LimitList, MhsError> {
        check_principal(&params.principal)?;
        let change = AccessChange::ClearQuota(params.principal.clone());
        self.recorder
            .record(
                &request.caller.principal,
                Change::Access(change),
                LIMITS_CLEARED,
                &params,
            )
            .await?;
        Ok(self.limits_for(&request.caller.principal))
    }
}

impl Handler<IssueOverride> for Quotas {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: IssueOverride,
    ) -> Result<Override, MhsError> {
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
        if !params.limit.is_overridable() {
            let cause = "a command meets only request_rate, operations and refusals";
            return Err(invalid_param("limit", cause));
        }
        self.cluster.state().device(&params.device_id)?;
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
            issued_by: request.caller.principal.id.clone(),
            expires_at: self.cluster.now().plus(ttl),
        };
        let change = AccessChange::Override(issued.clone());
        self.recorder
            .record(
                &request.caller.principal,
                Change::Access(change),
                OVERRIDE_ISSUED,
                &issued,
            )
            .await?;
        Ok(issued)
    }
}

impl Handler<ListOverrides> for Quotas {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        _: ListOverrides,
    ) -> Result<OverrideList, MhsError> {
        let access = self.cluster.state().access;
        let by = &request.caller.principal;
        let now = self.cluster.now();
        let live = access.overrides.iter().filter(|it| it.expires_at > now);
        let overrides: Vec<_> = live
            .filter(|it| by.is_operator() || it.principal == by.id)
            .cloned()
            .collect();
        Ok(OverrideList { overrides })
    }
}
