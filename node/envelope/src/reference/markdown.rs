//! The reference file for people.

use fabric_schemas::manifest::{Binding, Description, Fidelity, Limit, Manifest, WhenAbandoned};
use fabric_schemas::{CapabilityId, NOT_CERTIFIED, json};
use serde::Deserialize;

use super::{Action, Entry, Reference};
use crate::contract::{EffectiveLimits, quantity};

/// The Markdown view of a manifest's reference file. Text from the manifest cannot add markup,
/// lines or terminal escapes.
pub fn markdown(manifest: &Manifest) -> String {
    let mut page = Page::default();
    let device = &manifest.description;
    page.block(format!("# {}", text(&device.display_name)));
    let (id, risk) = (code(manifest.device_id.as_str()), device.safety.risk_class);
    page.block(format!("{id}, mode **{}**, risk **{risk:?}**", device.mode));
    page.block(text(&device.profile.summary));
    match manifest.reference.as_ref().map(Reference::deserialize) {
        Some(Ok(reference)) => page.reference(&reference, device),
        _ => page.block("This device has no reference file that can be read.".to_owned()),
    }
    page.block(format!(
        "`{NOT_CERTIFIED}`: these checks are software, not a safety function."
    ));
    page.blocks.join("\n\n") + "\n"
}

#[derive(Default)]
struct Page {
    blocks: Vec<String>,
}

impl Page {
    fn block(&mut self, block: String) {
        if !block.is_empty() {
            self.blocks.push(block);
        }
    }

    /// Left out if it has no items.
    fn section(&mut self, title: &str, items: impl IntoIterator<Item = String>) {
        let list = bullets(items);
        if !list.is_empty() {
            self.block(format!("## {title}\n\n{list}"));
        }
    }

    fn reference(&mut self, reference: &Reference, device: &Description) {
        let bindings = &device.capabilities;
        self.section("Measures", reference.measures.iter().map(entry));
        let writes = bindings
            .iter()
            .filter(|binding| binding.capability_id == CapabilityId::CONFIGURE);
        let checks = writes.flat_map(|binding| {
            let permit = binding
                .requires_permit
                .then(|| "Needs a permit.".to_owned());
            let resource = code(binding.resource.as_str());
            permit
                .into_iter()
                .chain(guards(binding))
                .map(move |guard| format!("Writing {resource}. {guard}"))
        });
        self.section("Adjusts", reference.adjusts.iter().map(entry).chain(checks));
        if !reference.actions.is_empty() {
            self.block("## Actions".to_owned());
        }
        for action in &reference.actions {
            let declared = bindings.iter().filter(|binding| {
                binding.capability_id == action.cap_id
                    && action
                        .resource
                        .as_ref()
                        .is_none_or(|id| *id == binding.resource)
            });
            self.action(action, declared.flat_map(guards));
        }
        self.section("Safety", safety(reference, device.fabric.when_abandoned));
        let narrowed = reference
            .overlay
            .iter()
            .flat_map(|overlay| &overlay.narrowed);
        self.section("Site limits", narrowed.map(|change| code(change)));
        self.section("Fidelity", reference.fidelity.iter().flat_map(fidelity));
        let facts = reference.facts.iter().map(|fact| {
            let place = fact
                .reference
                .as_ref()
                .map(|place| format!(", {}", text(place)));
            format!(
                "{} ({}{})",
                text(&fact.text),
                word(&fact.source),
                place.unwrap_or_default()
            )
        });
        self.section("Facts", facts);
        if !reference.tags.is_empty() {
            self.block(format!("Tags: {}", text(&reference.tags.join(", "))));
        }
    }

    fn action(&mut self, action: &Action, guards: impl Iterator<Item = String>) {
        let resource = action
            .resource
            .as_ref()
            .map(|id| format!(" on {}", code(id.as_str())));
        self.block(format!(
            "### {}{}",
            code(action.cap_id.as_str()),
            resource.unwrap_or_default()
        ));
        let traits = [
            (action.requires_permit, ", needs a permit"),
            (action.long_running, ", long-running"),
            (action.cancellable, ", cancellable"),
        ];
        let traits: String = traits
            .iter()
            .filter(|(has, _)| *has)
            .map(|(_, name)| *name)
            .collect();
        let summary = format!(
            "{} Risk {:?}{traits}.",
            text(&action.description),
            action.risk
        );
        self.block(summary.trim_start().to_owned());
        let outputs: Vec<_> = action
            .outputs
            .iter()
            .map(|output| code(&output.name))
            .collect();
        let returns = (!outputs.is_empty()).then(|| format!("Returns {}.", outputs.join(", ")));
        self.block(bullets(
            action.inputs.iter().map(entry).chain(guards).chain(returns),
        ));
    }
}

fn entry(entry: &Entry) -> String {
    let mut facts: Vec<String> = entry.kind.iter().map(word).collect();
    facts.extend(
        entry
            .unit
            .iter()
            .filter(|unit| *unit != "1")
            .map(|unit| text(unit)),
    );
    facts.extend((entry.required == Some(true)).then(|| "required".to_owned()));
    facts.extend(
        entry
            .choices
            .iter()
            .map(|all| format!("one of {}", literal(all))),
    );
    facts.extend(
        entry
            .default
            .iter()
            .map(|value| format!("default {}", literal(value))),
    );
    facts.extend(entry.limit.iter().flat_map(limit));
    facts.extend(
        entry
            .cap_id
            .iter()
            .map(|id| format!("through {}", code(id.as_str()))),
    );
    let resource = entry
        .resource
        .as_ref()
        .map(|id| format!(" of {}", code(id.as_str())));
    let description = entry
        .description
        .as_ref()
        .map(|words| format!(": {}", text(words)));
    let (resource, description) = (
        resource.unwrap_or_default(),
        description.unwrap_or_default(),
    );
    format!(
        "{}{resource} ({}){description}",
        code(&entry.name),
        facts.join(", ")
    )
}

fn limit(limit: &Limit) -> Vec<String> {
    let Limit::Rule(rule) = limit else {
        return vec!["**refused until site limits give a bound**".to_owned()];
    };
    let range = match (
        rule.min.as_ref().map(json::canonical),
        rule.max.as_ref().map(json::canonical),
    ) {
        (Some(min), Some(max)) => Some(format!("**{min} to {max}**")),
        (Some(min), None) => Some(format!("**at least {min}**")),
        (None, Some(max)) => Some(format!("**at most {max}**")),
        (None, None) => None,
    };
    let allowed = rule
        .allowed
        .iter()
        .map(|all| format!("**only** {}", literal(all)));
    range.into_iter().chain(allowed).collect()
}

/// The checks that the reference schema has no place for.
fn guards(binding: &Binding) -> Vec<String> {
    let effective = binding
        .effective_limits
        .iter()
        .flat_map(EffectiveLimits::deserialize);
    let budgets = effective
        .flat_map(|limits| limits.cumulative)
        .map(|budget| {
            let most = text(&quantity(&budget.limit.into(), budget.unit.as_deref()));
            format!(
                "{} adds up to at most {most} per {}.",
                code(&budget.path),
                budget.window
            )
        });
    let when = |field: &Option<String>| {
        field
            .as_ref()
            .map(|name| format!(" to set {}", code(name)))
            .unwrap_or_default()
    };
    let guards = &binding.guards;
    let slew = guards.slew.iter().map(|(name, slew)| {
        format!(
            "{} changes by at most {} in {} ms.",
            code(name),
            slew.max_change,
            slew.per_ms
        )
    });
    let rates = guards.rates.iter().map(|rate| {
        format!(
            "At most {} calls{} in {} ms.",
            rate.max_calls,
            when(&rate.when_set),
            rate.per_ms
        )
    });
    let preconditions = guards.preconditions.iter().map(|precondition| {
        format!(
            "Precondition{}: {}.",
            when(&precondition.when_set),
            text(&precondition.description)
        )
    });
    let readbacks = guards
        .readback
        .iter()
        .map(|(name, readback)| match readback.tolerance {
            0.0 => format!("{} is read back.", code(name)),
            tolerance => format!("{} is read back within {tolerance}.", code(name)),
        });
    budgets
        .chain(slew)
        .chain(rates)
        .chain(preconditions)
        .chain(readbacks)
        .collect()
}

fn safety(reference: &Reference, when_abandoned: WhenAbandoned) -> Vec<String> {
    let (safety, estop) = (&reference.safety, &reference.safety.estop);
    let mut lines = vec![
        format!("Safe state: {}", text(&safety.safe_state.description)),
        format!(
            "Stop: {}, within {} ms, latched until it is reset.",
            word(&estop.kind),
            estop.latency_ms
        ),
    ];
    lines.extend(
        estop
            .physical_ref
            .iter()
            .map(|place| format!("Physical stop: {}", text(place))),
    );
    lines.extend(
        estop
            .reenable
            .iter()
            .map(|id| format!("After a reset, call {}.", code(id.as_str()))),
    );
    lines.extend(
        estop
            .terminal
            .iter()
            .map(|why| format!("A stop lasts until the bench restarts: {}", text(why))),
    );
    lines.extend(safety.watchdog_ms.map(|ms| {
        format!("Watchdog: {ms} ms without a command or heartbeat brings the safe state.")
    }));
    lines.extend((when_abandoned == WhenAbandoned::Hold).then(|| {
        "Held on (`when_abandoned = \"hold\"`): it stays on when its owner has gone. Stops, \
         lockouts, interlocks and a watchdog still switch it off. So does its bench's shutdown, if \
         an interlock, a watchdog or `stop_after_ms` guards it."
            .to_owned()
    }));
    lines.extend(safety.interlocks.iter().map(|interlock| {
        let gated: String = interlock
            .required_for
            .iter()
            .map(|id| format!(", gates {}", code(id)))
            .collect();
        let (id, source) = (code(&interlock.id), word(&interlock.source));
        format!(
            "Interlock {id} ({source}{gated}): {}",
            text(&interlock.description)
        )
    }));
    lines
}

fn fidelity(contract: &Fidelity) -> Vec<String> {
    let (level, engine) = (contract.fidelity_level, text(&contract.engine));
    let claim = format!(
        "Level {level:?}, engine {engine}, determinism {}.",
        word(&contract.determinism.kind)
    );
    let authority = contract.authority.iter();
    let authority = authority
        .map(|(id, side)| format!("For {} the {} is the truth.", code(id.as_str()), word(side)));
    let gaps = contract
        .gaps
        .iter()
        .map(|gap| format!("Gap: {}", text(gap)));
    [claim].into_iter().chain(authority).chain(gaps).collect()
}

fn bullets(items: impl IntoIterator<Item = String>) -> String {
    let lines: Vec<_> = items.into_iter().map(|item| format!("- {item}")).collect();
    lines.join("\n")
}

/// How one of our enums is spelled on the wire.
fn word(variant: &impl serde::Serialize) -> String {
    json::canonical(variant).replace('"', "")
}

fn literal(value: &impl serde::Serialize) -> String {
    code(&json::canonical(value))
}

fn code(raw: &str) -> String {
    format!("`{}`", one_line(raw).replace('`', "'"))
}

fn text(raw: &str) -> String {
    let line = one_line(raw);
    // "1. " or "1) " at the start of a line would open a list.
    let digits = line.bytes().take_while(u8::is_ascii_digit).count();
    let mut escaped = String::new();
    for (at, character) in line.char_indices() {
        let opens_list = match character {
            '-' | '+' => at == 0,
            '.' | ')' => at == digits && at > 0 && line[at + 1..].starts_with(' '),
            _ => false,
        };
        if opens_list || "\\`*_[]<>&#|~".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

/// Without line breaks, control characters, or the marks that reverse the direction of text.
fn one_line(raw: &str) -> String {
    let unsafe_to_show =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let words: Vec<_> = raw.split_whitespace().collect();
    words.join(" ").replace(unsafe_to_show, "\u{fffd}")
}
