//! `--label KEY=VALUE`.

use std::collections::BTreeMap;

use fabric_schemas::Labels;
use fabric_schemas::json::abridge;
use fabric_schemas::secrets::redact;

use super::Failure;

/// They go to the session that the command opens, or with `--session-id` to the call itself.
#[derive(clap::Args)]
pub struct Labelled {
    /// A label that the receipts keep, such as run=42; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE")]
    labels: Vec<String>,
}

impl Labelled {
    pub fn checked(&self) -> Result<Labels, Failure> {
        parse(&self.labels)
    }
}

pub fn parse(typed: &[String]) -> Result<Labels, Failure> {
    let mistake = |cause: String| {
        let remedy = "Give each key once, as in `--label run=42 --label sample=A7`.";
        Failure::usage(format!("--label: {cause}"), remedy)
    };
    let shown = |text| abridge(&redact(text), 80);
    let mut pairs = BTreeMap::new();
    for pair in typed {
        let (key, value) = (pair.split_once('='))
            .ok_or_else(|| mistake(format!("{:?} is not KEY=VALUE", shown(pair))))?;
        if pairs.insert(key.to_owned(), value.to_owned()).is_some() {
            return Err(mistake(format!("{:?} is given twice", shown(key))));
        }
    }
    Labels::try_from(pairs).map_err(mistake)
}
