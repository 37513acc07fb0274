//! `labfabric time`.

use fabric_facade::methods::SetTime;
use fabric_facade::parse_param;
use fabric_schemas::Timestamp;

use super::{Context, Outcome, output};

#[derive(clap::Subcommand)]
pub enum Time {
    /// Set it to what the members' clocks show, backwards too. Set those clocks first
    Set {
        /// The right time, to within a minute, if this machine's clock does not show it
        #[arg(long, value_name = "TIME")]
        to: Option<Timestamp>,
        /// Why, for the record
        #[arg(long)]
        reason: String,
    },
}

impl Time {
    pub async fn run(&self, context: &Context) -> Outcome {
        let Self::Set { to, reason } = self;
        let set = SetTime {
            time: to.unwrap_or_else(Timestamp::now),
            reason: parse_param("reason", reason)?,
        };
        context.show(&context.ask(set).await?, |set| {
            output::line(format!(
                "the facility's time was {}, and is now {}",
                set.from, set.to
            ));
        })
    }
}
