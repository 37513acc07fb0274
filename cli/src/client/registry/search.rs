//! `labfabric registry search`.

use fabric_conformance_report::DISCLAIMER;
use fabric_evidence::signer::Signer;
use fabric_registry::{Hit, Index, Query, Trust};
use fabric_schemas::Timestamp;
use futures::future::join_all;
use serde_json::json;

use crate::client::access::wire_word;
use crate::client::failure::{Exit, Outcome};
use crate::client::{Failure, output};

#[derive(clap::Args)]
pub struct Search {
    /// Words in an id, title, description, tag, vendor or model
    text: Option<String>,
    /// A folder or a URL. Repeatable
    #[arg(short, long = "index", value_name = "INDEX", required = true)]
    indexes: Vec<String>,
    /// Accept only an index that this public key signed. Repeatable
    #[arg(long, value_name = "KEY")]
    signed_by: Vec<Signer>,
    /// Fail if any index cannot be read
    #[arg(long)]
    require_all: bool,
    /// An id, or a family such as `cap.fluid.*`
    #[arg(long)]
    capability: Option<String>,
    /// A whole tag, or its start and `*`. Repeatable
    #[arg(long = "tag")]
    tags: Vec<String>,
    /// At least this: unsigned, self_signed, registry_verified or manufacturer_signed
    #[arg(long, value_parser = wire_word::<Trust>)]
    trust: Option<Trust>,
    #[arg(long = "type", value_parser = ["package", "device", "adapter", "claim"])]
    kind: Option<String>,
    #[arg(long)]
    mode: Option<String>,
    #[arg(long)]
    vendor: Option<String>,
    #[arg(long)]
    family: Option<String>,
    #[arg(long)]
    track: Option<String>,
    #[arg(long)]
    tier: Option<String>,
    #[arg(long)]
    ring: Option<String>,
    #[arg(long)]
    license: Option<String>,
    /// Results on a page, up to 200
    #[arg(long, default_value_t = 25)]
    limit: usize,
    /// Go on from an earlier page
    #[arg(long)]
    cursor: Option<String>,
}

impl Search {
    pub async fn run(&self, as_json: bool) -> Outcome {
        let opened = join_all(
            self.indexes
                .iter()
                .map(|it| Index::open(it, &self.signed_by)),
        )
        .await;
        let (mut indexes, mut unavailable) = (Vec::new(), Vec::new());
        for index in opened {
            match index {
                Ok(index) => indexes.push(index),
                Err(mistake) if self.require_all || unavailable.len() + 1 == self.indexes.len() => {
                    return Err(mistake.into());
                }
                Err(mistake) => unavailable.push(mistake.to_string()),
            }
        }
        let page = fabric_registry::search(&indexes, &self.query(), Timestamp::now()).await;
        let page =
            page.map_err(|why| Failure::usage(why, "See `labfabric registry search --help`."))?;
        if as_json {
            let mut document = json!(page);
            (document["peers_unavailable"], document["disclaimer"]) =
                (json!(unavailable), DISCLAIMER.into());
            output::json(&document);
            return Ok(Exit::Success);
        }
        unavailable
            .iter()
            .for_each(|why| output::note(format!("warning: left out {why}")));
        if page.results.is_empty() {
            output::line("No record matches.");
            return Ok(Exit::Success);
        }
        output::table(
            ["TYPE", "ID", "TRUST", "REGISTRY", "STANDING"],
            page.results.iter().map(row),
        );
        if let Some(cursor) = page.cursor {
            output::note(format!("{} match. For more: --cursor {cursor}", page.total));
        }
        output::note(format!(
            "Trust says who signed a record, and allows nothing. {DISCLAIMER}"
        ));
        Ok(Exit::Success)
    }

    fn query(&self) -> Query {
        let equal = [
            ("type", &self.kind),
            ("mode", &self.mode),
            ("vendor", &self.vendor),
            ("family", &self.family),
            ("track", &self.track),
            ("tier", &self.tier),
            ("ring", &self.ring),
            ("license", &self.license),
        ];
        Query {
            text: self.text.clone(),
            capability: self.capability.clone(),
            tags: self.tags.clone(),
            trust: self.trust,
            equal: equal
                .into_iter()
                .filter_map(|(name, it)| Some((name, it.clone()?)))
                .collect(),
            limit: self.limit,
            cursor: self.cursor.clone(),
        }
    }
}

fn row(hit: &Hit) -> [String; 5] {
    let rank = (hit.tier.as_str()).map(|tier| format!("tier {tier}, ring {}", hit.ring));
    let words = [&hit.conformance["badge"], &hit.evidence["state"]]
        .map(|it| it.as_str().map(str::to_owned));
    let standing = rank
        .into_iter()
        .chain(words.into_iter().flatten())
        .chain(hit.flags.iter().map(|it| it.to_uppercase()));
    let id = fabric_schemas::json::abridge(&hit.id, 40);
    [
        hit.record_type.clone(),
        id,
        hit.trust.to_string(),
        hit.registry_id.clone(),
        Vec::from_iter(standing).join(", "),
    ]
}
