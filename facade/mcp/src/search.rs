//! `mhs__search`: from plain words to capabilities and readings.

mod words;

use std::collections::{BTreeSet, HashMap};

use fabric_schemas::catalogue::UNIT;
use fabric_schemas::manifest::{Binding, Manifest, Resource};
use fabric_schemas::purpose::TEST_HOOKS;
use fabric_schemas::{CapabilityId, DeviceId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::words::{meanings, quantity, stems};
use super::catalogue::bindings;
use super::inquiries::Usage;
use super::reply::{Answer, Reply};
use super::{Projection, describe};

const USUAL_MATCHES: usize = 5;
const MAX_MATCHES: usize = 50;
/// How much a word counts where it names the thing, describes it, or describes its device.
const NAMES: f64 = 3.0;
const DESCRIBES: f64 = 2.0;
const SURROUNDS: f64 = 1.0;
/// How much more a thing counts if the query names its device.
const OF_NAMED_DEVICE: f64 = 2.0;

#[derive(Deserialize)]
pub struct Query {
    query: String,
    limit: Option<usize>,
}

#[derive(Clone, Copy)]
enum SearchItem<'a> {
    Capability(&'a Binding),
    Reading(&'a Resource),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Match<'a> {
    Capability {
        device_id: &'a DeviceId,
        #[serde(flatten)]
        usage: Usage<'a>,
        description: String,
        input_schema: &'a Option<Value>,
    },
    Reading {
        device_id: &'a DeviceId,
        tool: &'static str,
        resource_id: &'a str,
        description: &'a str,
        state_schema: &'a Value,
    },
}

impl Projection {
    pub(super) async fn search(&self, Query { query, limit }: Query) -> Answer {
        let limit = limit.unwrap_or(USUAL_MATCHES).clamp(1, MAX_MATCHES);
        let catalogue = self.catalogue().await?;
        let (mut matches, mut offers) = (Vec::new(), HashMap::new());
        for (device, thing) in rank(&catalogue.devices, &query) {
            let device_id = &device.device_id;
            match thing {
                SearchItem::Reading(resource) => matches.push(Match::Reading {
                    device_id,
                    tool: "mhs__read",
                    resource_id: resource.resource_id.as_str(),
                    description: &device.description.display_name,
                    state_schema: &resource.state_schema,
                }),
                SearchItem::Capability(binding) => {
                    if !offers.contains_key(device_id) {
                        offers.insert(device_id, self.offers(&catalogue, device).await?);
                    }
                    let offer = offers[device_id].iter().find(|it| it.binding == binding);
                    matches.extend(offer.map(|offer| Match::Capability {
                        device_id,
                        usage: Usage::of(offer),
                        description: describe::description(device, offer, self.memory.presence),
                        input_schema: &binding.input_schema,
                    }));
                }
            }
            if matches.len() > limit {
                break;
            }
        }
        let more = matches.len() > limit;
        matches.truncate(limit);
        let mut result = json!({"matches": matches, "more": more});
        if stems(&query).any(|word| ["stop", "halt", "abort", "off"].contains(&word.as_str())) {
            result["next"] =
                "mhs__safe switches a device off. mhs__operations cancels your own work. mhs__estop is for emergencies.".into();
        } else if matches.is_empty() {
            result["next"] = "Try other words, or list all with mhs__devices.".into();
        } else {
            result["next"] = "Use mhs__call for a match whose tool is not in your list.".into();
        }
        Ok(Reply::of(result))
    }
}

/// What has any of the query's words, best first. A word counts for more the rarer it is.
fn rank<'a>(devices: &'a [Manifest], query: &str) -> Vec<(&'a Manifest, SearchItem<'a>)> {
    let asked = meanings(query);
    let wants_hooks = stems("test hook fault").any(|word| asked.contains(&word));
    let is_offered = |it: &&Binding| wants_hooks || !it.capability_id.matches(TEST_HOOKS);
    let mut things = Vec::new();
    for device in devices {
        let around = score_words(&asked, device_texts(device));
        let readings = device.description.resources.iter().map(SearchItem::Reading);
        let capabilities = bindings(device).filter(is_offered);
        for thing in capabilities.map(SearchItem::Capability).chain(readings) {
            let own = score_words(&asked, thing.texts(device));
            let weights: Vec<_> = own.iter().zip(&around).map(|(a, b)| a + b).collect();
            things.push((device, thing, weights));
        }
    }
    let rarity = |word: usize| {
        let holders = things
            .iter()
            .filter(|(.., weights)| weights[word] > 0.0)
            .count();
        (1.0 + things.len() as f64 / holders.max(1) as f64).ln()
    };
    let rarities: Vec<_> = (0..asked.len()).map(rarity).collect();
    let scored = things.into_iter().map(|(device, thing, weights)| {
        let sum: f64 = weights
            .iter()
            .zip(&rarities)
            .map(|(it, rarity)| it.sqrt() * rarity)
            .sum();
        let sum = if is_named(device, &asked) {
            sum * OF_NAMED_DEVICE
        } else {
            sum
        };
        (sum, device, thing)
    });
    let mut scored: Vec<_> = scored.filter(|(score, ..)| *score > 0.0).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored
        .into_iter()
        .map(|(_, device, thing)| (device, thing))
        .collect()
}

fn is_named(device: &Manifest, asked: &BTreeSet<String>) -> bool {
    let name = device.device_id.path().rsplit('/').next();
    let words: BTreeSet<_> = name.into_iter().flat_map(stems).collect();
    !words.is_empty() && words.is_subset(asked)
}

/// For each word that is asked for, the most that any of the texts gives it.
fn score_words(asked: &BTreeSet<String>, texts: Vec<(f64, &str)>) -> Vec<f64> {
    let mut weights = vec![0.0_f64; asked.len()];
    for (weight, text) in texts {
        for stem in stems(text) {
            if let Some(word) = asked.iter().position(|it| *it == stem) {
                weights[word] = weights[word].max(weight);
            }
        }
    }
    weights
}

fn device_texts(device: &Manifest) -> Vec<(f64, &str)> {
    let (about, profile) = (&device.description, &device.description.profile);
    let mut texts = vec![
        (NAMES, device.device_id.path()),
        (DESCRIBES, &about.display_name),
        (SURROUNDS, &profile.title),
        (SURROUNDS, &profile.summary),
    ];
    texts.extend(
        profile
            .tags
            .iter()
            .chain(&about.model)
            .map(|it| (DESCRIBES, it.as_str())),
    );
    texts
}

impl<'a> SearchItem<'a> {
    fn texts(self, device: &'a Manifest) -> Vec<(f64, &'a str)> {
        let mut texts = Vec::new();
        let (resource, schemas) = match self {
            Self::Capability(binding) => {
                let (id, semantics) = (&binding.capability_id, &binding.semantics);
                texts.push((NAMES, id.as_str()));
                texts.extend(semantics.tags.iter().map(|tag| (NAMES, tag.as_str())));
                let words = semantics.summary.iter().chain(&binding.title);
                texts.extend(words.map(|text| (DESCRIBES, text.as_str())));
                let resource = device.description.resource(&binding.resource);
                // A write is about its resource's whole state.
                let patched = resource.filter(|_| *id == CapabilityId::CONFIGURE);
                let schemas = binding.input_schema.iter().chain(&binding.output_schema);
                (
                    resource,
                    schemas.chain(patched.map(|it| &it.state_schema)).collect(),
                )
            }
            Self::Reading(resource) => {
                texts.push((DESCRIBES, "read state"));
                (Some(resource), vec![&resource.state_schema])
            }
        };
        if let Some(resource) = resource {
            let words = [resource.resource_id.as_str(), &resource.kind];
            texts.extend(
                words
                    .into_iter()
                    .chain(resource.title.as_deref())
                    .map(|it| (SURROUNDS, it)),
            );
        }
        for (name, field) in schemas
            .iter()
            .filter_map(|it| it["properties"].as_object())
            .flatten()
        {
            texts.push((DESCRIBES, name));
            let measured = field[UNIT].as_str().and_then(quantity);
            texts.extend(measured.map(|it| (DESCRIBES, it)));
            texts.extend(field["description"].as_str().map(|text| (SURROUNDS, text)));
        }
        texts
    }
}
