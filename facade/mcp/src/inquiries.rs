//! The tools that only look: at devices, their state, their safety and the record.

use fabric_schemas::manifest::{Manifest, Mode, RiskClass};
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, ResourceId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::catalogue::{Offer, is_among};
use super::command::chosen_id;
use super::reply::{Answer, Reply};
use super::sessions::Scope;
use super::{ASK_MS, Projection};
use fabric_facade::invalid_param;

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
}

#[derive(Deserialize)]
pub struct Evidence {
    device_id: Option<String>,
    command_id: Option<String>,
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
    capabilities: Vec<Use<'a>>,
    #[serde(flatten)]
    condition: Value,
}

/// What is on, and every stop. A device that is off and not stopped costs no words.
fn condition(status: Option<&Value>) -> Value {
    let Some(status) = status else {
        return json!({"output": {"state": "unknown"}});
    };
    let mut condition = json!({});
    if !status["output"].is_null() {
        condition["output"] = status["output"].clone();
    }
    if status["estop"]["engaged"] == true {
        condition["stops"] = status["estop"]["stops"].clone();
    }
    condition
}

/// How a capability is called.
#[derive(Serialize)]
pub struct Use<'a> {
    tool: String,
    capability_id: &'a CapabilityId,
    resource: &'a ResourceId,
    needs_approval: bool,
}

impl<'a> Use<'a> {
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
        let status = self
            .call::<Value>("mhs.safety.status", json!({"deadline_ms": ASK_MS}))
            .await;
        let status = status.unwrap_or_default();
        let statuses = status["devices"]
            .as_array()
            .map_or(std::slice::from_ref(&status), Vec::as_slice);
        let mut devices = Vec::new();
        for device in chosen.iter().take(DEVICES_IN_PAGE) {
            let (about, offers) = (&device.description, self.offers(&catalogue, device).await?);
            devices.push(Overview {
                device_id: &device.device_id,
                name: &about.display_name,
                mode: about.mode,
                risk_class: about.safety.risk_class,
                resources: about.resources.iter().map(|it| &it.resource_id).collect(),
                capabilities: offers.iter().map(Use::of).collect(),
                condition: condition(
                    statuses
                        .iter()
                        .find(|it| it["device_id"] == device.device_id.as_str()),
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
        self.describe::<Value>(&name, true).await.map(Reply::of)
    }

    pub(super) async fn read(&self, subject: Subject) -> Answer {
        let resource = subject.resource_id.as_deref();
        let device = match &subject.device_id {
            Some(name) => self.manifest(name).await?,
            None => self.only_device_with(resource).await?,
        };
        self.state(&device, resource).await.map(Reply::of)
    }

    pub(super) async fn state(
        &self,
        device: &Manifest,
        resource: Option<&str>,
    ) -> Result<Value, MhsError> {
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
        let params =
            json!({"device_id": device.device_id, "resource_id": resource, "deadline_ms": ASK_MS});
        self.call_within(&Scope::reading(device), "mhs.resource.read", params)
            .await
    }

    async fn only_device_with(&self, resource: Option<&str>) -> Result<Manifest, MhsError> {
        let mut devices: Vec<Manifest> = self.list_devices("full").await?;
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
        let params = json!({"device_id": self.named(subject.device_id)?, "deadline_ms": ASK_MS});
        self.call::<Value>("mhs.safety.status", params)
            .await
            .map(Reply::of)
    }

    pub(super) async fn evidence(&self, asked: Evidence) -> Answer {
        #[derive(Deserialize)]
        struct Page {
            receipts: Vec<Value>,
            cursor: Option<Value>,
            #[serde(default)]
            pending: Vec<Value>,
        }
        let device = self.named(asked.device_id)?;
        let command = asked.command_id.as_deref().map(chosen_id);
        let wanted = asked
            .last_n
            .unwrap_or(USUAL_RECEIPTS)
            .clamp(1, MAX_RECEIPTS);
        let (mut receipts, mut pending, mut cursor) = (Vec::new(), Vec::new(), None);
        for _ in 0..MAX_SEARCH_PAGES {
            let params = json!({"device_id": device, "command_id": command, "limit": wanted, "cursor": cursor});
            let page: Page = self.call("x-fabric.evidence.search", params).await?;
            receipts.extend(page.receipts);
            pending.extend(page.pending);
            cursor = page.cursor;
            if cursor.is_none() || receipts.len() >= wanted {
                break;
            }
        }
        let more = cursor.is_some() || receipts.len() > wanted;
        receipts.truncate(wanted);
        let mut result = json!({"receipts": receipts, "more": more, "pending": pending});
        if !asked.verify {
            return Ok(Reply::of(result));
        }
        let verdict: Value = self
            .call("mhs.evidence.verify", json!({"device_id": device}))
            .await?;
        let fault = fault_in(&verdict);
        result["valid"] = fault.is_none().into();
        result["whole"] = (fault.is_none() && device.is_none()).into();
        result["count"] = verdict["checked"].clone();
        result["head_digest"] = verdict["head_digest"].clone();
        result["verify"] = verdict;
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
fn fault_in(verdict: &Value) -> Option<String> {
    let checked = &verdict["x-fabric"];
    if verdict["valid"] != true {
        return Some(format!("The record is NOT sound: {}.", verdict["errors"]));
    }
    let gaps = &checked["gaps"];
    (checked["partial"] != false).then(|| {
        format!("The whole record was NOT verified: {gaps}. The part that was checked is sound.")
    })
}
