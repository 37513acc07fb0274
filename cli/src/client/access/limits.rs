//! `labfabric limits` and `labfabric overrides`.

use fabric_access::quota::{Limit, Quota, Threshold};
use fabric_facade::methods::{
    ClearLimits, IssueOverride, LimitList, ListLimits, ListOverrides, OverrideList, SetLimits,
};
use fabric_facade::parse_param;
use fabric_schemas::CommandId;

use super::{Context, Outcome, list, output, seconds, wire_word, word};

#[derive(clap::Subcommand)]
pub enum Limits {
    /// Show the soft and hard thresholds
    List,
    /// Set thresholds for the principals that a pattern matches
    #[command(
        after_help = "Example: labfabric limits set 'agent:*' request_rate=50/100 sessions=8"
    )]
    Set {
        principal: String,
        /// LIMIT=SOFT/HARD or LIMIT=HARD, of request_rate, operations, sessions, approvals, refusals
        #[arg(value_name = "LIMIT=SOFT/HARD", value_parser = threshold)]
        thresholds: Vec<(Limit, Threshold)>,
        /// Their share of a busy member, 1 to 100
        #[arg(long)]
        weight: Option<u32>,
        /// The highest priority that they may give a plan, 0 to 100
        #[arg(long, value_name = "PRIORITY")]
        max_priority: Option<u8>,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
    /// Forget what was set for a pattern
    Clear {
        principal: String,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
}

#[derive(clap::Subcommand)]
pub enum Overrides {
    /// Let one command past one of its principal's limits. The envelope still holds
    Issue {
        principal: String,
        /// request_rate, operations or refusals
        #[arg(value_parser = wire_word::<Limit>)]
        limit: Limit,
        /// The device that the command is for
        device: String,
        /// The id that the command will carry [default: a new one, which is printed]
        #[arg(long, value_name = "ULID")]
        command_id: Option<CommandId>,
        /// How long it may be used; at most 1h
        #[arg(long, value_name = "TIME", default_value = "5m", value_parser = seconds)]
        ttl: u64,
        /// Why, for the record
        #[arg(long)]
        reason: String,
    },
    /// List the overrides that have not expired
    List,
}

fn threshold(text: &str) -> Result<(Limit, Threshold), String> {
    let example = || "write one such as request_rate=50/100".to_owned();
    let (limit, numbers) = text.split_once('=').ok_or_else(example)?;
    let (soft, hard) = numbers.split_once('/').unwrap_or((numbers, numbers));
    let (soft, hard) = (soft.parse().ok().zip(hard.parse().ok())).ok_or_else(example)?;
    Ok((wire_word(limit)?, Threshold { soft, hard }))
}

impl Limits {
    pub async fn run(&self, context: &Context) -> Outcome {
        let answer = match self {
            Self::List => context.ask(ListLimits {}).await?,
            Self::Set {
                principal,
                thresholds,
                weight,
                max_priority,
                reason,
            } => {
                let set = SetLimits {
                    principal: principal.clone(),
                    thresholds: thresholds.iter().copied().collect(),
                    weight: *weight,
                    max_priority: *max_priority,
                    reason: parse_param("reason", reason)?,
                };
                context.ask(set).await?
            }
            Self::Clear { principal, reason } => {
                let clear = ClearLimits {
                    principal: principal.clone(),
                    reason: parse_param("reason", reason)?,
                };
                context.ask(clear).await?
            }
        };
        context.show(&answer, show_limits)
    }
}

fn show_limits(answer: &LimitList) {
    let row = |whose: &str, rule: &Quota| {
        let [rate, operations, sessions, approvals, refusals] = Limit::ALL.map(|limit| {
            let set = rule.thresholds.get(&limit);
            set.map(|it| format!("{}/{}", it.soft, it.hard))
                .unwrap_or_default()
        });
        [
            whose.to_owned(),
            rate,
            operations,
            sessions,
            approvals,
            refusals,
            word(&rule.weight),
            word(&rule.max_priority),
        ]
    };
    let rules = answer.rules.iter();
    let rules = rules.map(|(pattern, rule)| row(pattern, rule));
    let defaults = Quota {
        thresholds: answer.defaults.clone(),
        weight: Some(1),
        max_priority: Some(answer.default_max_priority),
    };
    let header = [
        "PRINCIPAL",
        "REQUEST_RATE",
        "OPERATIONS",
        "SESSIONS",
        "APPROVALS",
        "REFUSALS",
        "WEIGHT",
        "MAX_PRIORITY",
    ];
    output::table(header, rules.chain([row("(default)", &defaults)]));
}

impl Overrides {
    pub async fn run(&self, context: &Context) -> Outcome {
        let Self::Issue {
            principal,
            limit,
            device,
            command_id,
            ttl,
            reason,
        } = self
        else {
            return context.show(&context.ask(ListOverrides {}).await?, show_overrides);
        };
        let command_id = command_id.unwrap_or_else(CommandId::generate);
        let issue = IssueOverride {
            principal: principal.clone(),
            limit: *limit,
            device_id: context.device(device).await?,
            command_id,
            reason: parse_param("reason", reason)?,
            ttl_s: Some(*ttl),
        };
        context.show(&context.ask(issue).await?, |issued| {
            output::line(command_id.to_string());
            let until = issued.expires_at;
            output::note(format!(
                "The command of {principal} with this id passes `{limit}` until {until}."
            ));
        })
    }
}

fn show_overrides(answer: &OverrideList) {
    let header = [
        "PRINCIPAL",
        "LIMIT",
        "DEVICE",
        "COMMAND",
        "EXPIRES",
        "REASON",
    ];
    let rows = answer.overrides.iter().map(|it| {
        [
            word(&it.principal),
            word(&it.limit),
            it.device_id.path().to_owned(),
            word(&it.command_id),
            word(&it.expires_at),
            word(&it.reason),
        ]
    });
    list("overrides", header, rows);
}
