//! Looking out for the failure of a running action, in every reply.
//!
//! Some instruments report an alarm only once, in the next reply to any query. That may be the
//! read of somebody else than the action.

use std::sync::OnceLock;

use crate::Credentials;
use crate::wire::{Condition, Field, Reply};

pub struct Watch {
    /// One with no query is tested on every reply.
    conditions: Vec<Condition>,
    failure: OnceLock<String>,
}

impl Watch {
    pub fn new(conditions: Vec<Condition>) -> Self {
        Self {
            conditions,
            failure: OnceLock::new(),
        }
    }

    /// The conditions that need a query.
    pub fn polled(&self) -> impl Iterator<Item = &Condition> {
        let conditions = self.conditions.iter();
        conditions.filter(|it| it.source.query.is_some())
    }

    /// The first failure that was seen, as a sentence whose subject is the instrument.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Returns whether the reply shows a failure.
    pub(super) fn note(&self, asked: &Field, reply: &Reply, credentials: &Credentials) -> bool {
        let Some(condition) = self.conditions.iter().find(|it| {
            let applies = it.source.query.is_none() || it.source.request() == asked.request();
            applies && it.holds(reply) == Ok(true)
        }) else {
            return false;
        };
        self.failure.get_or_init(|| {
            let means = condition
                .means
                .as_deref()
                .unwrap_or("the action has failed");
            let said = credentials.quote(reply.text.as_deref().unwrap_or_default());
            format!("reports that {means}, by answering {said}")
        });
        true
    }
}
