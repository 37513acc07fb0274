//! `x-fabric.alarms.*`. An order goes to the alarm's owner: its device's bench, or else the cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_facade::methods::{
    AcknowledgeAlarm, AlarmList, ListAlarms, RemoveAlarm, SetAlarm, ShelveAlarm,
};
use fabric_facade::{invalid_param, owner, parse_params, refuse_tokens};
use fabric_proto::bench::BenchCall;
use fabric_schemas::alarm::{AlarmOrder, AlarmRule, AlarmStatus, MAX_SHELF_MS, unknown_alarm};
use fabric_schemas::{DeviceId, MhsError};
use tokio::time::{Instant, sleep};

use super::call::benches;
use super::{Answer, Call, Serve};

/// How long the answer to an order waits for the endpoint's own copy of the alarm to show it.
const COPY_WITHIN: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(25);

impl Serve for ListAlarms {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let mut list = list(call).await;
        list.alarms.retain(|it| call.caller.may_see_alarm(it));
        Ok(list.into())
    }
}

impl Serve for SetAlarm {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        check_rule_params(call)?;
        call.readable_device(&self.device_id)?;
        let id = self.rule.id.to_string();
        let is_other = |it: &AlarmStatus| it.device_id.as_ref() != Some(&self.device_id);
        let mut known = call.endpoint.alarms().into_iter();
        if let Some(other) = known.find(|it| it.id == id && is_other(it)) {
            let cause = format!("an alarm on {} has this id", other.subject());
            return Err(invalid_param("id", &cause).remedy("Remove that one, or use another id."));
        }
        let order = AlarmOrder::Set(Box::new(self.rule));
        Ok(order_at_bench(call, self.device_id, id, order)
            .await?
            .into())
    }

    async fn refuse(fault: MhsError, call: &Call<'_>) -> MhsError {
        check_rule_params(call).err().unwrap_or(fault)
    }
}

/// Read by itself, the rule refuses a misspelt limit, and its errors name their parameter.
fn check_rule_params(call: &Call<'_>) -> Result<(), MhsError> {
    let mut params = call.params.clone();
    params.remove("device_id");
    parse_params::<AlarmRule>(&params).map(drop)
}

impl Serve for RemoveAlarm {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        Ok(give(call, self.id, AlarmOrder::Remove).await?.into())
    }
}

impl Serve for AcknowledgeAlarm {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let order = AlarmOrder::Acknowledge(self.reason);
        Ok(give(call, self.id, order).await?.into())
    }
}

impl Serve for ShelveAlarm {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        if self.for_ms > MAX_SHELF_MS {
            return Err(invalid_param("for_ms", "a shelf lasts 30 days at most"));
        }
        let order = AlarmOrder::Shelve {
            for_ms: self.for_ms,
            suspends_action: self.suspend_action,
            reason: self.reason,
        };
        Ok(give(call, self.id, order).await?.into())
    }
}

/// Each bench's own word, and for one that does not answer, what the endpoint last heard.
async fn list(call: &Call<'_>) -> AlarmList {
    let asked: BTreeSet<_> = benches(call.readable_devices().iter().map(|it| &it.device_id));
    let ask = |_: &_| BenchCall::ListAlarms;
    let answers = call.ask_each::<Vec<AlarmStatus>>(asked, call.brief_deadline(), ask);
    let answers = answers.await;
    let mut alarms = Vec::new();
    for known in call.endpoint.alarms() {
        if known.device_id.is_none() {
            alarms.push(known);
        } else if !answers.given.contains_key(&known.process) {
            alarms.push(known.without_data("its bench does not answer"));
        }
    }
    let coverage = answers.coverage();
    for (bench, given) in answers.given {
        let is_own = |it: &AlarmStatus| it.device_id.as_ref().and_then(DeviceId::bench);
        alarms.extend((given.into_iter()).filter(|it| is_own(it).as_ref() == Some(&bench)));
    }
    alarms.sort_by(|one, other| (one.kind, &one.id).cmp(&(other.kind, &other.id)));
    AlarmList { alarms, coverage }
}

async fn give(call: &Call<'_>, id: String, order: AlarmOrder) -> Result<AlarmStatus, MhsError> {
    let find = |alarms: Vec<AlarmStatus>| alarms.into_iter().find(|it| it.id == id);
    let alarm = match find(call.endpoint.alarms()) {
        Some(known) => known,
        None => find(list(call).await.alarms).ok_or_else(|| unknown_alarm(&id))?,
    };
    if order == AlarmOrder::Remove && alarm.rule.as_ref().is_none_or(|rule| rule.id != &*id) {
        let error = invalid_param("id", "no operator set this alarm, so none can remove it");
        return Err(error.remedy("Shelve it, or change the profile that it comes from."));
    }
    match alarm.device_id {
        Some(device) => order_at_bench(call, device, id, order).await,
        None => {
            refuse_tokens(&call.params)?;
            call.authority()?;
            let by = &call.caller.principal;
            call.endpoint.order_alarm(by, &id, order).await
        }
    }
}

async fn order_at_bench(
    call: &Call<'_>,
    device_id: DeviceId,
    id: String,
    order: AlarmOrder,
) -> Result<AlarmStatus, MhsError> {
    refuse_tokens(&call.params)?;
    // It can lift a guard, so it needs a token that is known to be still valid.
    call.authority()?;
    let (bench, removes) = (owner(&device_id)?, order == AlarmOrder::Remove);
    let order = BenchCall::OrderAlarm {
        device_id,
        by: call.caller.principal.clone(),
        id,
        order,
    };
    let alarm: Box<AlarmStatus> = call.ask(&bench, order, call.deadline).await?;
    let is_shown = || {
        let mut known = call.endpoint.alarms().into_iter();
        match known.find(|it| it.id == alarm.id) {
            Some(copy) => copy.revision >= alarm.revision,
            None => removes || alarm.rule.is_none(),
        }
    };
    let give_up = call.deadline.min(Instant::now() + COPY_WITHIN);
    while !is_shown() && Instant::now() < give_up {
        sleep(LOOK_EVERY).await;
    }
    Ok(*alarm)
}
