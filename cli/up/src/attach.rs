//! `--attach PROFILE=ADDRESS`: a real instrument beside the simulated ones.

use std::env;
use std::str::FromStr;

use anyhow::{Context, ensure};
use fabric_drivers::{Address, Profile};
use fabric_schemas::Name;
use fabric_schemas::manifest::Mode;

use crate::layout::simulated_devices;

#[derive(Clone)]
pub struct Attachment {
    pub name: Name,
    /// A bundled profile's name, or an absolute path.
    pub profile: String,
    pub address: Option<Address>,
    pub mode: Mode,
    /// Any other keys of its `[[device]]`.
    pub more: toml::Table,
}

impl FromStr for Attachment {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        // Both a path and an address may hold `=`.
        let before_address = text.split_once("://").map_or(text, |(head, _)| head);
        let (profile, _) = before_address
            .rsplit_once('=')
            .context("write PROFILE=ADDRESS, such as julabo=tcp://127.0.0.1:9999")?;
        let address = text[profile.len() + 1..]
            .parse()
            .map_err(anyhow::Error::msg)?;
        let here = env::current_dir()?;
        let loaded = Profile::load(profile, &here)?;
        ensure!(
            loaded.permissions().is_none(),
            "an adapter needs `signed_by`; add it to b1's file, and run `labfabric reload`"
        );
        let (name, mode) = (loaded.name().clone(), loaded.physical_mode());
        ensure!(
            !simulated_devices().any(|taken| name == taken),
            "b1 already has a simulated `{name}`; attach a copy of the profile with another `name`"
        );
        (loaded.driver(Address::clone(&address), mode))
            .map_err(|error| anyhow::Error::msg(error.message.clone()))?;
        let profile = match Profile::BUNDLED.contains(&profile) {
            true => profile.to_owned(),
            false => here.join(profile).display().to_string(),
        };
        Ok(Self {
            name,
            profile,
            address: Some(address),
            mode,
            more: toml::Table::new(),
        })
    }
}
