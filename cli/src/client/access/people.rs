//! `labfabric people`.

use std::path::PathBuf;

use fabric_facade::methods::AddPerson;
use fabric_facade::parse_param;
use fabric_schemas::secrets::{generate_token, token_hash};
use fabric_source::Mistake;
use fabric_trust::RootKey;

use super::{Context, Outcome, output};

#[derive(clap::Subcommand)]
pub enum People {
    /// Add an operator who counts as another person, and print their token this once
    Add {
        /// Such as operator:second. The name of an operator who lost their token gives them a new one
        name: String,
        /// The facility's root.key, which does not leave this machine
        #[arg(long, value_name = "FILE")]
        root_key: PathBuf,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
}

impl People {
    pub async fn run(&self, context: &Context) -> Outcome {
        let Self::Add {
            name,
            root_key,
            reason,
        } = self;
        let unusable = |why| Mistake::new("--root-key", why);
        let root = RootKey::read(root_key).map_err(unusable)?;
        let token = generate_token();
        let token_hash = token_hash(&token);
        let signature = root.sign(AddPerson::statement(name, token_hash).as_bytes());
        let add = AddPerson {
            name: name.clone(),
            token_hash,
            signature: hex::encode(signature.map_err(unusable)?),
            reason: parse_param("reason", reason)?,
        };
        let mut added = context.ask(add).await?;
        added.json["token"] = token.as_str().into();
        context.show(&added, |added| {
            output::line(&token);
            output::note(format!(
                "This is {}, and it is not shown again. Give it to {name}, keep no copy, and revoke every token that they got from an operator.",
                added.token_id
            ));
        })
    }
}
