//! `labfabric alarm`.

use fabric_facade::methods::{AcknowledgeAlarm, ListAlarms, RemoveAlarm, SetAlarm, ShelveAlarm};
use fabric_facade::{parse_param, parse_params};
use fabric_schemas::alarm::{AlarmAction, AlarmRule, AlarmState, AlarmStatus, Severity};
use fabric_schemas::{Object, json};
use serde::Serialize;
use serde_json::Value;

use super::{Context, Outcome, list, output, seconds, wire_word, word};

#[derive(clap::Subcommand)]
pub enum Alarms {
    /// List the rules, and the facility's own alarms
    List,
    /// Have a device's bench watch a field. With no limit, it watches that the field can be read
    Set(Box<Rule>),
    /// Remove a rule
    Remove {
        /// As `alarm list` shows it
        id: String,
    },
    /// Say that you know of an alarm
    #[command(alias = "ack")]
    Acknowledge {
        /// As `alarm list` shows it
        id: String,
        /// What you found or did, for the record
        #[arg(long)]
        reason: String,
    },
    /// Hold back an alarm's notifications for a time
    Shelve {
        /// As `alarm list` shows it
        id: String,
        /// Such as 2h. With 0 it comes off the shelf
        #[arg(long = "for", value_name = "TIME", value_parser = milliseconds)]
        for_ms: u64,
        /// Hold back its `safe` or `stop` too
        #[arg(long)]
        suspend_action: bool,
        /// Why, for the record
        #[arg(long)]
        reason: String,
    },
}

/// Its fields are the method's parameters. One that is left out has the method's default.
#[derive(clap::Args, Serialize)]
pub struct Rule {
    /// A name for the alarm, such as too-hot
    id: String,
    /// The device, such as b1/oven
    #[serde(skip)]
    device: String,
    /// A field of its state
    field: String,
    /// The field's resource, if several have it
    #[arg(long)]
    resource: Option<String>,
    /// The lowest value that is in order
    #[arg(long, allow_hyphen_values = true, value_parser = finite)]
    min: Option<f64>,
    /// The highest value that is in order
    #[arg(long, allow_hyphen_values = true, value_parser = finite)]
    max: Option<f64>,
    /// The fastest change that is in order, up or down, for each second
    #[arg(long, value_parser = finite)]
    max_rate: Option<f64>,
    /// The time over which the change is taken [default: 1s]
    #[arg(long = "rate-window", value_name = "TIME", value_parser = milliseconds)]
    rate_window_ms: Option<u64>,
    /// How long a limit must be broken [default: 0]
    #[arg(long = "for", value_name = "TIME", value_parser = milliseconds)]
    for_ms: Option<u64>,
    /// How long the reading may be missing [default: 10s]
    #[arg(long = "no-data", value_name = "TIME", value_parser = milliseconds)]
    no_data_ms: Option<u64>,
    /// How far inside its limit the value must return [default: 0]
    #[arg(long, value_parser = finite)]
    hysteresis: Option<f64>,
    /// info, minor or major [default: major]
    #[arg(long, value_parser = wire_word::<Severity>)]
    severity: Option<Severity>,
    /// What whoever is notified should do
    #[arg(long)]
    guidance: Option<String>,
    /// Let it end with its cause, unacknowledged
    #[arg(long = "no-latch", action = clap::ArgAction::SetFalse)]
    latch: bool,
    /// notify, safe or stop [default: notify]
    #[arg(long, value_parser = wire_word::<AlarmAction>)]
    action: Option<AlarmAction>,
}

pub(super) fn milliseconds(text: &str) -> Result<u64, String> {
    seconds(text).map(|seconds| seconds * 1000)
}

/// JSON would turn any other into no limit at all.
fn finite(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|it: &f64| it.is_finite());
    number.ok_or_else(|| "write a number, such as 60 or 1e-6".to_owned())
}

impl Alarms {
    pub async fn run(&self, context: &Context) -> Outcome {
        let (done, answer) = match self {
            Self::List => return show_all(context).await,
            Self::Set(rule) => {
                let mut params = match json::to_value(rule) {
                    Value::Object(params) => params,
                    _ => Object::new(),
                };
                params.retain(|_, value| !value.is_null());
                let set = SetAlarm {
                    rule: parse_params(&params)?,
                    device_id: context.device(&rule.device).await?,
                };
                ("set", context.ask(set).await?)
            }
            Self::Remove { id } => {
                let remove = RemoveAlarm { id: id.clone() };
                ("removed", context.ask(remove).await?)
            }
            Self::Acknowledge { id, reason } => {
                let (id, reason) = (id.clone(), parse_param("reason", reason)?);
                let acknowledge = AcknowledgeAlarm { id, reason };
                ("acknowledged", context.ask(acknowledge).await?)
            }
            Self::Shelve {
                id,
                for_ms,
                suspend_action,
                reason,
            } => {
                let shelve = ShelveAlarm {
                    id: id.clone(),
                    for_ms: *for_ms,
                    reason: parse_param("reason", reason)?,
                    suspend_action: *suspend_action,
                };
                let done = if *for_ms == 0 { "unshelved" } else { "shelved" };
                (done, context.ask(shelve).await?)
            }
        };
        context.show(&answer, |alarm| {
            output::line(format!("{done}: {} on {}", alarm.id, alarm.subject()));
            let rule = alarm.rule.as_ref().map(|rule| ("rule", in_words(rule)));
            output::facts(rule.into_iter().chain(handling(alarm)));
        })
    }
}

async fn show_all(context: &Context) -> Outcome {
    context.show(&context.ask(ListAlarms {}).await?, |answer| {
        let rows = answer.alarms.iter().map(|alarm| {
            [
                alarm.id.clone(),
                word(&alarm.state),
                word(&alarm.severity),
                alarm.subject().to_owned(),
                alarm.rule.as_ref().map_or(word(&alarm.kind), in_words),
            ]
        });
        list("alarms", ["ID", "STATE", "SEVERITY", "ON", "RULE"], rows);
        for alarm in &answer.alarms {
            if alarm.state != AlarmState::Ok || alarm.shelved.is_some() {
                output::line("");
                show_alarm(alarm);
            }
        }
    })
}

/// What was found, and who has done what about it.
pub fn show_alarm(alarm: &AlarmStatus) {
    let kind = word(&alarm.kind);
    output::line(match alarm.state {
        AlarmState::Ok => format!("In order: {}", alarm.subject()),
        AlarmState::Unacknowledged => format!("ENDED, not acknowledged ({kind}) {alarm}"),
        _ => format!("ALARM ({kind}) {alarm}"),
    });
    let facts = [("id", alarm.id.clone())].into_iter();
    output::facts(facts.chain(handling(alarm)));
}

fn handling(alarm: &AlarmStatus) -> Vec<(&'static str, String)> {
    let mut facts = Vec::from_iter(alarm.raised_at.map(|at| ("raised", at.to_string())));
    if let Some(note) = &alarm.acknowledged {
        facts.push(("acknowledged", note.to_string()));
    }
    if let Some(shelf) = &alarm.shelved {
        facts.push(("shelved", format!("until {}, {}", shelf.until, shelf.note)));
        if shelf.suspends_action {
            facts.push(("action", "SUSPENDED".to_owned()));
        }
    }
    facts
}

fn in_words(rule: &AlarmRule) -> String {
    let limits = [
        rule.min.map(|min| format!("below {min}")),
        rule.max.map(|max| format!("above {max}")),
        rule.max_rate.map(|rate| format!("faster than {rate}/s")),
    ];
    let mut causes = Vec::from_iter(limits.into_iter().flatten());
    if let Some(last) = causes.last_mut().filter(|_| rule.for_ms > 0) {
        *last += &format!(" for {} s", rule.for_ms as f64 / 1000.0);
    }
    causes.push("missing".to_owned());
    let (field, action) = (&rule.field, word(&rule.action));
    format!("{field} {}: {action}", causes.join(" or "))
}
