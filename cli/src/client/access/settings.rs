//! `labfabric settings`.

use std::fs::File;
use std::path::PathBuf;

use fabric_config::settings;
use fabric_facade::methods::{GetSettings, SetSettings};
use fabric_source::Source;

use super::{Connection, Context, Outcome, output, word};

#[derive(clap::Args)]
pub struct Settings {
    /// A TOML file with `durability`, `retention_days` and `[time_stamps]`. What it leaves out returns to its default
    file: Option<PathBuf>,
    #[command(flatten)]
    pub connection: Connection,
}

impl Settings {
    pub async fn run(&self) -> Outcome {
        let context = Context::at(&self.connection)?;
        let held = match &self.file {
            None => context.ask(GetSettings {}).await?,
            Some(file) => {
                let source = Source::read(file, File::open(file))?;
                let written: settings::Settings = source.parse_versioned(settings::VERSION)?;
                context.ask(SetSettings(written)).await?
            }
        };
        context.show(&held, |held| {
            let time_stamps = held.time_stamps.as_ref().map_or("none".to_owned(), |it| {
                format!("{}, every {} s", it.url, it.every_s.seconds())
            });
            output::facts([
                ("durability", word(&held.durability)),
                ("retention_days", word(&held.retention_days)),
                ("time_stamps", time_stamps),
                ("fresh_sign_in", held.fresh_sign_in.to_string()),
                ("operator_accounts", word(&held.operator_accounts)),
            ]);
        })
    }
}
