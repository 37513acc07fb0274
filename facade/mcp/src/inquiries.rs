//! The tools that only look: at devices, their state, their safety and the record.

use fabric_schemas::labels::Labels;
use fabric_schemas::manifest::{Manifest, Mode, RiskClass};
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, ResourceId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Projection;
use super::catalogue::{Offer, is_among};
use super::command::chosen_id;
use super::reply::{Answer, Reply};
use super::sessions::Scope;
use super::summary::summarise_arrays;
use fabric_facade::invalid_param;
use fabric_facade::methods::{
    GetSafetyStatus, ReadResource, SafetyReport, SearchEvidence, VerifyEvidence, VerifyReport,
};
use fabric_facade::{Document, IntoRequest, parse_param};
use fabric_schemas::reading::Reading;
use fabric_schemas::status::{ActiveStop, SafetyStatus};

const DEVICES_IN_PAGE: usize = 50;
const USUAL_RECEIPTS: usize = 10;
const MAX_RECEIPTS: usize = 50;
/// A search's page may be empty though more follow.
const MAX_SEARCH_PAGES: usize = 8;

#[derive(Deserialize)]
pub struct Selection {
    pattern: Option<String>,
    cursor: Option<String>,
}

#[derive(Deserialize)]
pub struct Subject {
    device_id: Option<String>,
    resource_id: Option<String>,
    #[serde(default)]
    whole_arrays: bool,
    #[serde(default)]
    labels: Labels,
}

#[derive(Deserialize)]
pub struct Evidence {
    device_id: Option<String>,
    command_id: Option<String>,
    #[serde(default)]
    labels: Labels,
    last_n: Option<usize>,
    #[serde(default)]
    verify: bool,
}

#[derive(Serialize)]
struct Overview<'a> {
    device_id: &'a DeviceId,
    name: &'a str,
    mode: Mode,
    risk_class: RiskClass,
    resources: Vec<&'a ResourceId>,
    capabilities: Vec<Usage<'a>>,
    #[serde(flatten)]
    condition: Condition<'a>,
}

/// What is on, and every stop. A device that is off and not stopped costs no words.
#[derive(Serialize)]
struct Condition<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stops: Option<&'a [ActiveStop]>,
}

impl<'a> Condition<'a> {
    fn of(status: Option<&'a SafetyStatus>) -> Self {
        let Some(status) = status else {
            let output = Some(json!({"state": "unknown"}));
            return Self {
                output,
                stops: None,
            };
        };
        Self {
            output: status.output.as_ref().map(|output| json!(output)),
            stops: status.estop.engaged.then_some(&status.estop.stops),
        }
    }
}

/// How a capability is called.
#[derive(Serialize)]
pub struct Usage<'a> {
    tool: String,
    capability_id: &'a CapabilityId,
    resource: &'a ResourceId,
    needs_approval: bool,
}

impl<'a> Usage<'a> {
    pub fn of(offer: &Offer<'a>) -> Self {
        Self {
            tool: offer.tool.as_deref().unwrap_or("mhs__call").to_owned(),
            capability_id: &offer.binding.capability_id,
            resource: &offer.binding.resource,
            needs_approval: offer.needs_approval,
        }
    }
}

impl Projection {
    pub(super) async fn devices(&self, Selection { pattern, cursor }: Selection) -> Answer {
        let (catalogue, cursor) = (self.catalogue().await?, cursor.unwrap_or_default());
        let mut chosen: Vec<_> = catalogue.devices.iter().collect();
        chosen.retain(|it| {
            *it.device_id.as_str() > *cursor && is_among(pattern.as_slice(), &it.device_id)
        });
        // The list is of use even while no bench answers.
        let report = self.call(GetSafetyStatus::default()).await;
        let statuses = report.map(SafetyReport::into_statuses).unwrap_or_default();
        let mut devices = Vec::new();
        for device in chosen.iter().take(DEVICES_IN_PAGE) {
            let (about, offers) = (&device.description, self.offers(&catalogue, device).await?);
            devices.push(Overview {
                device_id: &device.device_id,
                name: &about.display_name,
                mode: about.mode,
                risk_class: about.safety.risk_class,
                resources: about.resources.iter().map(|it| &it.resource_id).collect(),
                capabilities: (offers.iter().filter(|it| it.is_listed()))
                    .map(Usage::of)
                    .collect(),
                condition: Condition::of(
                    statuses.iter().find(|it| it.device_id == device.device_id),
                ),
            });
        }
        let mut result = json!({"devices": devices});
        if let Some(last) = devices.last().filter(|_| chosen.len() > devices.len()) {
            result["cursor"] = last.device_id.as_str().into();
        }
        Ok(Reply::of(result))
    }

    pub(super) async fn inspect(&self, subject: Subject) -> Answer {
        let name = subject.device_id.unwrap_or_default();
        let mut manifest = self.describe(&name).await?;
        let resources = manifest.get_mut("resources").and_then(Value::as_array_mut);
        let states = resources.into_iter().flatten();
        for state in states.filter_map(|it| it.get_mut("state")) {
            summarise_arrays(state);
        }
        Ok(Reply::of(manifest))
    }

    pub(super) async fn read(&self, subject: Subject) -> Answer {
        let resource = subject.resource_id.as_deref();
        let device = match &subject.device_id {
            Some(name) => self.manifest(name).await?,
            None => self.only_device_with(resource).await?,
        };
        let mut reading = self.state(&device, resource, subject.labels).await?.json;
        let is_summarised = !subject.whole_arrays && summarise_arrays(&mut reading["state"]);
        Ok(match is_summarised {
            true => Reply::of(reading).and("Long arrays are summarised; whole_arrays gives them."),
            false => Reply::of(reading),
        })
    }

    /// With labels, the bench keeps the reading in its record.
    pub(super) async fn state(
        &self,
        device: &Manifest,
        resource: Option<&str>,
        labels: Labels,
    ) -> Result<Document<Reading>, MhsError> {
        let known = device.description.resources.iter();
        let known: Vec<_> = known.map(|it| it.resource_id.as_str()).collect();
        let resource = match (resource, &known[..]) {
            (Some(id), _) | (None, &[id]) => id,
            _ => {
                return Err(invalid_param(
                    "resource_id",
                    &format!("name one of {}", known.join(", ")),
                ));
            }
        };
        let mut read =
            ReadResource::whole(&device.device_id, &parse_param("resource_id", resource)?);
        read.additions.labels = labels;
        self.call_within(&Scope::reading(device), read.verbatim())
            .await
    }

    async fn only_device_with(&self, resource: Option<&str>) -> Result<Manifest, MhsError> {
        let mut devices: Vec<Manifest> = self.manifests().await?;
        devices.retain(|device| {
            let mut own = device.description.resources.iter();
            resource.is_none_or(|id| own.any(|it| it.resource_id == id))
        });
        let count = devices.len();
        match devices.pop() {
            Some(only) if count == 1 => Ok(only),
            Some(_) => Err(invalid_param(
                "device_id",
                &format!("{count} devices fit, so name one"),
            )),
            None => Err(MhsError::new(
                Code::ResourceUnknown,
                "no device has such a resource",
            )),
        }
    }

    fn named(&self, device: Option<String>) -> Result<Option<DeviceId>, MhsError> {
        device.map(|name| self.device_id(&name)).transpose()
    }

    pub(super) async fn safety(&self, subject: Subject) -> Answer {
        let device_id = self.named(subject.device_id)?;
        self.call(GetSafetyStatus { device_id }.verbatim())
            .await
            .map(Reply::of)
    }

    pub(super) async fn evidence(&self, asked: Evidence) -> Answer {
        let device = self.named(asked.device_id)?;
        let command = asked.command_id.as_deref().map(chosen_id);
        let wanted = asked
            .last_n
            .unwrap_or(USUAL_RECEIPTS)
            .clamp(1, MAX_RECEIPTS);
        let (mut receipts, mut pending, mut cursor) = (Vec::new(), Vec::new(), None);
        let mut hints = Vec::new();
        for _ in 0..MAX_SEARCH_PAGES {
            let query = SearchEvidence {
                device_id: device.clone(),
                command_id: command,
                labels: asked.labels.clone(),
                limit: Some(wanted),
                cursor,
                ..SearchEvidence::default()
            };
            let page = self.call(query).await?;
            receipts.extend(page.receipts);
            pending.extend(page.coverage.pending);
            hints.extend(page.coverage.hints);
            cursor = page.cursor;
            if cursor.is_none() || receipts.len() >= wanted {
                break;
            }
        }
        let more = cursor.is_some() || receipts.len() > wanted;
        receipts.truncate(wanted);
        let mut result = json!({"receipts": receipts, "more": more, "pending": pending});
        if receipts.is_empty() && !hints.is_empty() {
            result["hints"] = hints.into();
        }
        if !asked.verify {
            return Ok(Reply::of(result));
        }
        let verify = VerifyEvidence {
            bundle: None,
            device_id: device.clone(),
        };
        let verdict = self.call(verify.verbatim()).await?;
        let fault = fault_in(&verdict);
        result["valid"] = fault.is_none().into();
        result["whole"] = (fault.is_none() && device.is_none()).into();
        result["count"] = verdict.checked.into();
        result["head_digest"] = json!(verdict.head_digest);
        result["verify"] = verdict.json;
        let reply = Reply::of(result)
            .error_if(fault.is_some())
            .and(&fault.unwrap_or_default());
        Ok(match device.and_then(|id| id.bench()) {
            Some(bench) => reply.and(&format!(
                "Only the chain of bench {bench} was checked, not the facility's record."
            )),
            None => reply,
        })
    }
}

/// None only if the whole record was checked, and is sound.
fn fault_in(verdict: &VerifyReport) -> Option<String> {
    if !verdict.valid {
        return Some(format!(
            "The record is NOT sound: {}.",
            json!(verdict.errors)
        ));
    }
    let verified = verdict.verified.as_ref();
    verified.is_none_or(|it| it.partial).then(|| {
        let gaps = json!(verified.map(|it| &it.gaps));
        format!("The whole record was NOT verified: {gaps}. The part that was checked is sound.")
    })
}
