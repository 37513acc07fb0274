//! Reading values: their queries, and those that say whether they are valid and how to scale them.

use std::sync::Arc;
use std::time::Duration;

use fabric_envelope::instrument::Blob;
use fabric_schemas::Code;
use serde_json::Value;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::Line;
use crate::DriverError;
use crate::wire::Kind;
use crate::wire::conversion::{Conversion, Term, sum};
use crate::wire::{Condition, Field, Reply, quote};

/// One field, as just read.
#[derive(Debug)]
pub enum Reading {
    Value(Value),
    /// NaN stands for a number that has no value.
    Array(Vec<f64>),
    Block(Blob),
    /// A value or an array that the instrument doubts, for this reason. It can be shown, and
    /// decides nothing.
    Uncertain(Box<Reading>, String),
    /// The instrument says that it has no valid value, in this way.
    NoValue(String),
    /// The scale that the instrument gave is of no use, for this reason.
    NoScale(String),
}

impl Reading {
    /// None for an array, a block, or a field with no good value.
    pub fn value(&self) -> Option<&Value> {
        match self {
            Self::Value(value) => Some(value),
            _ => None,
        }
    }
}

enum Unread {
    NoValue(String),
    NoScale(String),
    Failed(DriverError),
}

impl From<DriverError> for Unread {
    fn from(error: DriverError) -> Self {
        Self::Failed(error)
    }
}

/// Reads several fields at about one time. Those that share a query are read from one reply.
pub struct Reader<'a> {
    began: Instant,
    /// What was asked and what came of it, in order.
    replies: Vec<(&'a Field, Result<Arc<Reply>, DriverError>)>,
    /// The latest of those that the present field has used.
    latest_used: usize,
    /// How many earlier replies are no longer used.
    forgotten: usize,
    /// What the instrument holds against one of the replies that the present field has used.
    doubt: Option<String>,
    age: Duration,
}

fn share_a_reply(a: &Field, b: &Field) -> bool {
    a.is_binary() == b.is_binary() && a.request() == b.request()
}

fn query_of(field: &Field) -> &str {
    field.query.as_deref().unwrap_or_default()
}

impl<'a> Reader<'a> {
    pub fn begin() -> Self {
        Self {
            began: Instant::now(),
            replies: Vec::new(),
            latest_used: 0,
            forgotten: 0,
            doubt: None,
            age: Duration::ZERO,
        }
    }

    /// How many queries it has sent.
    pub fn queries(&self) -> usize {
        self.forgotten + self.replies.len()
    }

    /// From here on it asks anew for what it has had replies to.
    pub fn forget_replies(&mut self) {
        self.forgotten += std::mem::take(&mut self.replies).len();
        self.latest_used = 0;
    }

    /// How old the oldest reply already was when it began.
    pub fn age(&self) -> Duration {
        self.age
    }

    /// An error means that a query went unanswered, was refused, or got a reply that does not fit.
    pub async fn read(
        &mut self,
        line: &mut Line,
        kind: Kind,
        field: &'a Field,
    ) -> Result<Reading, DriverError> {
        if field.block.is_some() {
            let blocks = line.ask(field).await?.blocks;
            return Ok(Reading::Block(
                blocks
                    .into_iter()
                    .next()
                    .unwrap_or_else(|| Vec::new().into()),
            ));
        }
        self.doubt = None;
        match self.read_valid(line, kind, field).await {
            Ok(reading) => Ok(
                match self.doubt.take().filter(|_| !field.accept_uncertain) {
                    Some(why) => Reading::Uncertain(reading.into(), why),
                    None => reading,
                },
            ),
            Err(Unread::NoValue(why)) => Ok(Reading::NoValue(why)),
            Err(Unread::NoScale(why)) => Ok(Reading::NoScale(why)),
            Err(Unread::Failed(error)) => Err(error),
        }
    }

    /// Whether the instrument now shows what `condition` tests for.
    pub async fn test(
        &mut self,
        line: &mut Line,
        condition: &'a Condition,
    ) -> Result<bool, DriverError> {
        let reply = self.reply(line, &condition.source, 0).await?;
        (condition.holds(&reply)).map_err(|it| line.misfit(&condition.source, &reply, &it))
    }

    /// The field's conversion as the instrument has it now, for a write. An error says why there is
    /// none.
    pub async fn present_conversion(
        &mut self,
        line: &mut Line,
        field: &'a Field,
    ) -> Result<Result<Conversion, String>, DriverError> {
        match self.conversion(line, field, 0, |_| true).await {
            Ok(conversion) => Ok(Ok(conversion)),
            Err(
                Unread::NoValue(why)
                | Unread::NoScale(why)
                | Unread::Failed(DriverError::Failed(_, why)),
            ) => Ok(Err(why)),
            Err(Unread::Failed(error)) => Err(error),
        }
    }

    /// A sensor can come back, or a gauge change its range, between two queries. So a source that
    /// has a query of its own is asked both before and after the value.
    async fn read_valid(
        &mut self,
        line: &mut Line,
        kind: Kind,
        field: &'a Field,
    ) -> Result<Reading, Unread> {
        let is_apart = |source: &Field| !share_a_reply(source, field);
        self.latest_used = 0;
        self.validate(line, field, 0, is_apart).await?;
        let before = self.conversion(line, field, 0, is_apart).await?;
        let reply = self.reply(line, field, self.latest_used).await?;
        let own = self.latest_used;
        self.validate(line, field, own, |_| true).await?;
        if self.conversion(line, field, own, is_apart).await? != before {
            let why = line.describe("changed its scale while it was read");
            return Err(Unread::NoScale(why));
        }
        let by = self.conversion(line, field, own, |_| true).await?;
        let reading = if kind == Kind::Array {
            // Off this task, so that a stop can take the line from it meanwhile.
            let (field, reply) = (field.clone(), reply.clone());
            let numbers = spawn_blocking(move || field.array(&reply, by)).await;
            let numbers = numbers.unwrap_or(Err("an array".into()));
            numbers.map(|numbers| numbers.map(Reading::Array))
        } else {
            let value = field.converted(kind, &reply, by);
            let value = value.map(|value| line.credentials.redact_value(value));
            value.map(|value| (!value.is_null()).then_some(Reading::Value(value)))
        };
        let reading = reading.map_err(|expected| line.misfit(field, &reply, &expected))?;
        reading.ok_or_else(|| no_value(line, field, &reply, "it has no value"))
    }

    /// Tests those of the field's conditions whose source `is_due`, on replies `from` that one on.
    async fn validate(
        &mut self,
        line: &mut Line,
        field: &'a Field,
        from: usize,
        is_due: impl Fn(&Field) -> bool,
    ) -> Result<(), Unread> {
        for condition in field.valid.iter().filter(|it| is_due(&it.source)) {
            let source = &condition.source;
            let reply = self.reply(line, source, from).await?;
            if !(condition.holds(&reply)).map_err(|it| line.misfit(source, &reply, &it))? {
                let means = condition.means.as_deref();
                let means = means.unwrap_or("the reading is not valid");
                return Err(no_value(line, source, &reply, means));
            }
        }
        Ok(())
    }

    /// Of the constants, and of those terms whose source `is_due`, on replies `from` that one on.
    async fn conversion(
        &mut self,
        line: &mut Line,
        field: &'a Field,
        from: usize,
        is_due: impl Fn(&Field) -> bool,
    ) -> Result<Conversion, Unread> {
        let mut numbers = [Vec::new(), Vec::new(), Vec::new()];
        for (index, terms) in [&field.minus, &field.times, &field.add]
            .into_iter()
            .enumerate()
        {
            for term in terms {
                if term.source().is_none_or(&is_due) {
                    numbers[index].push(self.number(line, term, from).await?);
                }
            }
        }
        let [minus, times, add] = numbers;
        let times: f64 = times.into_iter().product();
        if !times.is_normal() {
            let why = line.describe(&format!("gives {times} as the factor of its readings"));
            return Err(Unread::NoScale(why));
        }
        Ok(Conversion {
            minus: minus.into_iter().fold(0.0, sum),
            times,
            add: add.into_iter().fold(0.0, sum),
        })
    }

    async fn number(
        &mut self,
        line: &mut Line,
        term: &'a Term,
        from: usize,
    ) -> Result<f64, Unread> {
        let (source, power_of_ten) = match term {
            Term::Constant(number) => return Ok(*number),
            Term::Read {
                source,
                power_of_ten,
            } => (source, *power_of_ten),
        };
        let reply = self.reply(line, source, from).await?;
        let value = source.value_in(Kind::Number, &reply);
        let value = value.map_err(|expected| line.misfit(source, &reply, &expected))?;
        let number = value.as_f64().map(|number| match power_of_ten {
            true => 10f64.powf(number),
            false => number,
        });
        number.ok_or_else(|| no_value(line, source, &reply, "it has no scale"))
    }

    /// The first reply to the field's query that is not before the one at `from`. It asks if there
    /// is none yet.
    async fn reply(
        &mut self,
        line: &mut Line,
        field: &'a Field,
        from: usize,
    ) -> Result<Arc<Reply>, DriverError> {
        let is_it = |at: &usize| share_a_reply(self.replies[*at].0, field);
        let index = (from..self.replies.len()).find(is_it);
        let index = index.unwrap_or(self.replies.len());
        if index == self.replies.len() {
            let waited = self.began.elapsed();
            let reply = line.ask(field).await;
            let age = reply.as_ref().map_or(Duration::ZERO, |reply| reply.age);
            self.age = self.age.max(age.saturating_sub(waited));
            self.replies.push((field, reply.map(Arc::new)));
        }
        self.latest_used = self.latest_used.max(index);
        let reply = self.replies[index].1.clone()?;
        self.doubt = self.doubt.take().or_else(|| doubt(line, field, &reply));
        Ok(reply)
    }
}

fn doubt(line: &Line, field: &Field, reply: &Reply) -> Option<String> {
    let (asked, said) = (query_of(field), reply.doubt.as_deref()?);
    let said = line.credentials.quote(said);
    Some(line.describe(&format!("says of {}: {said}", quote(asked))))
}

fn no_value(line: &Line, field: &Field, reply: &Reply, means: &str) -> Unread {
    if let Some(why) = doubt(line, field, reply).filter(|_| reply.text.is_none()) {
        return Unread::NoValue(why);
    }
    let asked = quote(query_of(field));
    Unread::NoValue(line.describe(&match &reply.text {
        Some(text) => {
            let said = line.credentials.quote(text);
            format!("answered {asked} with {said}: {means}")
        }
        None => format!("says that it has no value for {asked}"),
    }))
}

impl Line {
    fn misfit(&mut self, field: &Field, reply: &Reply, expected: &str) -> DriverError {
        let text = reply.text.as_deref().unwrap_or_default();
        let why = self.unexpected_reply(query_of(field), text, expected);
        DriverError::Failed(Code::DeviceFailed, why)
    }
}
