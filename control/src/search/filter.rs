//! Reads the index for one query, to skip the receipts that cannot match it.

use fabric_facade::methods::SearchEvidence;

use super::Sight;
use super::block::{Places, Span, locate, seq_before};
use super::facts::{Term, fingerprint};
use super::index::{Index, IndexError, SPAN_LEVEL_BITS, SPAN_LEVELS};

pub struct IndexFilter<'a> {
    index: &'a Index,
    /// A match has a term of each.
    required: Vec<Vec<Trail>>,
    times: Option<Span>,
    command: Option<u16>,
    /// The latest block that was sifted, and its candidates.
    sifted: Option<(u64, Places)>,
    pub look_ups: usize,
}

/// One term, followed from the newest block to the oldest.
struct Trail {
    term: Term,
    /// Its latest posting that has not been passed. None once there is no more.
    at: Option<(u64, Places)>,
}

enum Sifted {
    Candidates(Places),
    /// Nothing from the start of this block upwards can match.
    Before(u64),
}

impl<'a> IndexFilter<'a> {
    pub fn new(
        index: &'a Index,
        query: &SearchEvidence,
        sight: Sight<'_>,
    ) -> Result<Self, IndexError> {
        let mut required = Term::required_by(query);
        if query.device_id.is_none() {
            let (seen, unseen): (Vec<_>, Vec<_>) = index.devices()?.into_iter().partition(sight);
            if !unseen.is_empty() {
                required.push(seen.iter().map(Term::device).collect());
            }
        }
        let at = Some((u64::MAX, Places::default()));
        let trails = |terms: Vec<_>| terms.into_iter().map(|term| Trail { term, at }).collect();
        let times = (query.since.or(query.until)).map(|_| Span {
            earliest_ms: query.since.map_or(0, |since| since.as_ms()),
            latest_ms: (query.until).map_or(u64::MAX, |until| until.as_ms().saturating_sub(1)),
        });
        Ok(Self {
            index,
            required: required.into_iter().map(trails).collect(),
            times,
            command: query.command_id.map(fingerprint),
            sifted: None,
            look_ups: 0,
        })
    }

    /// `seq` itself if that receipt may match. Otherwise a lower number, with no match between.
    pub fn lower(&mut self, seq: u64) -> Result<u64, IndexError> {
        let (block, place) = locate(seq);
        let places = match self.sifted {
            Some((sifted, places)) if sifted == block => places,
            _ => match self.sift(block)? {
                Sifted::Candidates(places) => self.sifted.insert((block, places)).1,
                Sifted::Before(block) => return Ok(seq_before(block)),
            },
        };
        let candidate = (0..=place).rev().find(|place| places.has(*place));
        Ok(seq_before(block) + candidate.map_or(0, |place| place as u64 + 1))
    }

    fn sift(&mut self, block: u64) -> Result<Sifted, IndexError> {
        if let Some(first) = self.out_of_time(block)? {
            return Ok(Sifted::Before(first));
        }
        let mut places = Places::ALL;
        for trails in &mut self.required {
            for trail in trails.iter_mut() {
                if trail.at.is_some_and(|(at, _)| at > block) {
                    self.look_ups += 1;
                    trail.at = self.index.posting(trail.term, block)?;
                }
            }
            let postings = || trails.iter().filter_map(|trail| trail.at);
            let latest = postings().map(|(at, _)| at).max();
            if latest != Some(block) {
                return Ok(Sifted::Before(latest.map_or(0, |latest| latest + 1)));
            }
            let here = postings().filter(|(at, _)| *at == block);
            places = places.and(here.fold(Places::default(), |all, (_, some)| all.or(some)));
        }
        if places != Places::default() && (self.times.is_some() || self.command.is_some()) {
            places = places.and(self.by_columns(block)?);
        }
        Ok(Sifted::Candidates(places))
    }

    /// The first block of the widest node around `block` that lies outside the query's times.
    fn out_of_time(&mut self, block: u64) -> Result<Option<u64>, IndexError> {
        let Some(times) = self.times else {
            return Ok(None);
        };
        let mut widest = None;
        for level in 0..SPAN_LEVELS {
            self.look_ups += 1;
            if (self.index.span(level, block)?).is_none_or(|span| span.overlaps(times)) {
                break;
            }
            let bits = level * SPAN_LEVEL_BITS;
            widest = Some(block >> bits << bits);
        }
        Ok(widest)
    }

    fn by_columns(&mut self, block: u64) -> Result<Places, IndexError> {
        self.look_ups += 1;
        let Some(columns) = self.index.columns(block)? else {
            return Ok(Places::ALL);
        };
        let mut places = Places::default();
        for (place, (after_ms, command)) in columns.rows.into_iter().enumerate() {
            let at_ms = columns.earliest_ms + after_ms;
            if (self.times).is_none_or(|it| (it.earliest_ms..=it.latest_ms).contains(&at_ms))
                && self.command.is_none_or(|wanted| wanted == command)
            {
                places.add(place);
            }
        }
        Ok(places)
    }
}
