//! `labfabric settings`.

use std::fs::File;
use std::path::PathBuf;

use fabric_config::settings;
use fabric_facade::methods::{GetSettings, SetSettings};
use fabric_source::Source;

use super::{Connection, Context, Outcome, output, word};

#[derive(clap::Args)]
pub struct Settings {
    /// A TOML file. `durability` and `retention_days` return to their defaults if it leaves them out; `fresh_sign_in`, `[time_stamps]` and `[operator_accounts]` stay
    file: Option<PathBuf>,
    /// Return all that the file leaves out to its default
    #[arg(long, requires = "file")]
    replace: bool,
    #[command(flatten)]
    pub connection: Connection,
}

impl Settings {
    pub async fn run(&self) -> Outcome {
        let context = Context::at(&self.connection)?;
        let Some(file) = &self.file else {
            let held = context.ask(GetSettings {}).await?;
            return context.show(&held, |held| output::facts(in_words(held)));
        };
        let source = Source::read(file, File::open(file))?;
        let mut wanted: settings::Settings = source.parse_versioned(settings::VERSION)?;
        let written: toml::Table = source.parse()?;
        let held = context.ask(GetSettings {}).await?;
        let stays = |key: &str| !self.replace && !written.contains_key(key);
        if stays("time_stamps") {
            wanted.time_stamps.clone_from(&held.time_stamps);
        }
        if stays("fresh_sign_in") {
            wanted.fresh_sign_in = held.fresh_sign_in;
        }
        if stays("operator_accounts") {
            (wanted.operator_accounts).clone_from(&held.operator_accounts);
        }
        let set = context.ask(SetSettings(wanted)).await?;

        let mut facts = in_words(&set);
        for ((key, now), (_, was)) in facts.iter_mut().zip(in_words(&held)) {
            if *now == was {
                continue;
            }
            if !written.contains_key(*key) {
                output::note(format!(
                    "warning: the file leaves out {key}, which was {was} and is now {now}"
                ));
            }
            *now += &format!(" (was {was})");
        }
        context.show(&set, |_| output::facts(facts.clone()))
    }
}

fn in_words(held: &settings::Settings) -> [(&'static str, String); 5] {
    let time_stamps = held.time_stamps.as_ref().map_or("none".to_owned(), |it| {
        let root = it.root_pem.as_ref().map_or("", |_| ", under its root_pem");
        format!("{}, every {} s{root}", it.url, it.every_s.seconds())
    });
    [
        ("durability", word(&held.durability)),
        ("retention_days", word(&held.retention_days)),
        ("time_stamps", time_stamps),
        ("fresh_sign_in", held.fresh_sign_in.to_string()),
        ("operator_accounts", word(&held.operator_accounts)),
    ]
}
