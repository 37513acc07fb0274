//! The tools that every facility has (TPT-044). `fixed.json` holds what a model reads of them.

use std::sync::{Arc, LazyLock};

use fabric_envelope::contract::check_structure;
use fabric_schemas::{Code, MhsError, Object};
use rmcp::model::{Tool, ToolAnnotations};
use serde::Deserialize;
use serde_json::{Value, json};

use super::host::Host;
use super::reply::Answer;
use super::{Projection, plans};
use fabric_facade::offload::OUTSIDE_DISPATCH;
use fabric_facade::parse_params;

pub const STOP: &str = "mhs__estop";
pub const SAFE: &str = "mhs__safe";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Texts {
    instructions: String,
    controls: Object,
    receipt: Object,
    tools: Vec<Definition>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Definition {
    name: String,
    description: String,
    effect: Effect,
    arguments: Object,
    #[serde(default)]
    required: Vec<String>,
    /// The control properties that it takes beside its `arguments`.
    #[serde(default)]
    controls: Vec<String>,
    /// The members of its result, if that is not a receipt.
    result: Option<Object>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Effect {
    Reads,
    /// It can end work, but begin none.
    Stops,
    /// It begins no work, but is of use only to a token that may act, and listed only for one.
    Prepares,
    Acts,
}

static TEXTS: LazyLock<Texts> = LazyLock::new(|| {
    serde_json::from_str(include_str!("fixed.json")).expect("well-formed definitions")
});
static TOOLS: LazyLock<Vec<(Tool, Effect)>> = LazyLock::new(|| {
    TEXTS
        .tools
        .iter()
        .map(|it| (it.tool(), it.effect))
        .collect()
});

impl Definition {
    fn tool(&self) -> Tool {
        let mut properties = controls().clone();
        properties.retain(|name, _| self.controls.contains(name));
        properties.extend(self.arguments.clone());
        let mut input = object_schema(properties);
        input.insert("required".to_owned(), self.required.clone().into());
        input.insert("additionalProperties".to_owned(), false.into());
        let hints = ToolAnnotations::new()
            .read_only(self.effect == Effect::Reads)
            .destructive(self.effect == Effect::Acts)
            .open_world(self.effect == Effect::Acts);
        Tool::new(self.name.clone(), self.description.clone(), input)
            .with_raw_output_schema(output_schema(
                self.result.as_ref().unwrap_or(&TEXTS.receipt),
            ))
            .with_annotations(hints)
    }
}

fn object_schema(properties: Object) -> Object {
    let members = [("type", "object".into()), ("properties", properties.into())];
    members
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

/// It requires nothing, because some hosts hold an error's content to it too.
fn output_schema(members: &Object) -> Arc<Object> {
    let typed = members
        .iter()
        .map(|(name, kind)| (name.clone(), json!({"type": kind})));
    let mut properties: Object = typed.collect();
    properties.insert("mhs_error".to_owned(), json!({"type": ["object", "null"]}));
    Arc::new(object_schema(properties))
}

pub fn instructions() -> &'static str {
    &TEXTS.instructions
}

/// The arguments that select or bound a command, and are no part of its input (TPT-033).
pub fn controls() -> &'static Object {
    &TEXTS.controls
}

pub fn receipt_schema() -> Arc<Object> {
    output_schema(&TEXTS.receipt)
}

pub fn tools<'a>(may_act: bool) -> impl Iterator<Item = &'a Tool> {
    let is_of_use =
        move |effect: &Effect| may_act || matches!(effect, Effect::Reads | Effect::Stops);
    (TOOLS.iter().filter(move |(_, effect)| is_of_use(effect))).map(|(tool, _)| tool)
}

/// Whether the tool's purpose is to make a device act. Any that is not fixed is a capability's.
pub fn commands(name: &str) -> bool {
    matches!(name, "mhs__call" | "mhs__write" | "mhs__plan_run" | SAFE)
        || !tools(true).any(|tool| tool.name == name)
}

impl Projection {
    pub(super) async fn use_tool(&self, name: &str, mut arguments: Object, host: &Host) -> Answer {
        if matches!(name, "mhs__reset" | "mhs__permit") {
            let message = "only a person resets a stop or approves a command";
            return Err(MhsError::new(Code::Forbidden, message)
                .detail("policy", "operator_tools=false")
                .remedy("Tell a person why the device stopped. For a permit, use mhs__approval."));
        }
        let Some(tool) = tools(true).find(|tool| tool.name == name) else {
            return self.command(name, arguments, host).await;
        };
        // Some hosts send null for what the model left out.
        arguments.retain(|_, value| !value.is_null());
        if name == STOP {
            return self.stop(&arguments).await;
        }
        check_structure(
            &tool.schema_as_json_value(),
            &Value::from(arguments.clone()),
        )?;
        macro_rules! given {
            () => {
                parse_params(&arguments)?
            };
        }
        match name {
            "mhs__search" => OUTSIDE_DISPATCH.run(self.search(given!())).await,
            "mhs__devices" => OUTSIDE_DISPATCH.run(self.devices(given!())).await,
            "mhs__inspect" => self.inspect(given!()).await,
            "mhs__read" => self.read(given!()).await,
            "mhs__safety" => self.safety(given!()).await,
            "mhs__data" => self.data(given!()).await,
            "mhs__evidence" => self.evidence(given!()).await,
            "mhs__call" | "mhs__write" => self.command(name, arguments, host).await,
            SAFE => self.make_safe(given!(), given!(), host).await,
            "mhs__keep_on" => self.hold_output(given!(), given!(), host).await,
            "mhs__approval" => self.approval(given!(), given!(), host).await,
            "mhs__operations" => self.operations(given!(), given!(), host).await,
            "mhs__outcome" => self.outcome(given!()).await,
            "mhs__alarms" => self.alarms(given!()).await,
            "mhs__history" => self.history(given!()).await,
            "mhs__lease" => self.lease(given!()).await,
            "mhs__plan_preflight" if !arguments.contains_key("plan") => Ok(plans::language()),
            "mhs__plan_preflight" => self.preflight(given!()).await,
            "mhs__plan_run" => self.run_plan(given!(), given!(), host).await,
            "mhs__plans" => self.plans(given!(), given!(), host).await,
            _ => Err(MhsError::new(
                Code::Internal,
                format!("nothing serves {name}"),
            )),
        }
    }
}
