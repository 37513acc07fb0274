//! `mcp` and `stdio`: the facility, served to the process that started this one.

use fabric_mcp::{DEFAULT_WAIT_MS, Options};
use fabric_schemas::MhsError;
use tokio::io::{stdin, stdout};

use super::Connection;
use super::failure::{Exit, Outcome};
use super::interrupt::Interrupts;

#[derive(clap::Args)]
pub struct Mcp {
    /// List the tools of these devices only, however many they are, such as 'b1/*'
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    devices: Vec<String>,
    /// With more tools than this, list only the fixed ones [default: as many as fit 8,000 tokens, or no limit with --devices]
    #[arg(long, value_name = "N")]
    max_tools: Option<usize>,
    /// How long a tool waits for an outcome before it answers `running`
    #[arg(long, value_name = "MS", default_value_t = DEFAULT_WAIT_MS)]
    wait_ms: u64,
    #[command(flatten)]
    connection: Connection,
}

impl Mcp {
    pub async fn run(self) -> Outcome {
        let options = Options::new(self.devices, self.max_tools, self.wait_ms);
        let options = options.map_err(super::Failure::of_argument)?;
        let client = self.connection.client_for_agent()?;
        fabric_mcp::serve(client, options, stdin(), stdout(), interruption()?).await?;
        Ok(Exit::Success)
    }
}

pub async fn stdio(connection: &Connection) -> Outcome {
    fabric_server::stdio::serve(connection.client()?, stdin(), stdout(), interruption()?).await;
    Ok(Exit::Success)
}

fn interruption() -> Result<impl Future<Output = ()>, MhsError> {
    let mut interrupts = Interrupts::listen()?;
    Ok(async move { interrupts.next().await })
}
