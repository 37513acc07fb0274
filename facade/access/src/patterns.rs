//! A map whose keys are patterns, searched by the text that they match.

/// A pattern is filed piece by piece, where the pieces are what stands between its stars. A search
/// looks up parts of its text, so it never visits the patterns that begin or go on otherwise.
pub(super) struct Patterns<T> {
    /// By the last piece of the pattern.
    ends: Pieces<T>,
    /// By a piece that a star follows: the rest of the pattern.
    rests: Pieces<Patterns<T>>,
}

/// Sorted by length, and then by text.
struct Pieces<T>(Vec<(Box<str>, T)>);

impl<T> Default for Patterns<T> {
    fn default() -> Self {
        Self {
            ends: Pieces(Vec::new()),
            rests: Pieces(Vec::new()),
        }
    }
}

impl<T: Default> Patterns<T> {
    pub fn entry(&mut self, pattern: &str) -> &mut T {
        match pattern.split_once('*') {
            Some((piece, rest)) => self.rests.entry(piece).entry(rest),
            None => self.ends.entry(pattern),
        }
    }

    /// Hands `found` the value of each pattern that [`glob`](super::glob) matches with `text`.
    pub fn matching(&self, text: &str, found: &mut impl FnMut(&T)) {
        self.search(text, false, found);
    }

    pub fn each(&self, found: &mut impl FnMut(&T)) {
        self.ends.0.iter().for_each(|(_, value)| found(value));
        self.rests.0.iter().for_each(|(_, rest)| rest.each(found));
    }

    /// After a star, the next piece may start anywhere in `text`.
    fn search(&self, text: &str, after_star: bool, found: &mut impl FnMut(&T)) {
        let last_start = |length| if after_star { text.len() - length } else { 0 };
        for length in self.ends.lengths(text.len()) {
            if (after_star || length == text.len())
                && let Some(value) = self.ends.get(text.get(text.len() - length..))
            {
                found(value);
            }
        }
        for length in self.rests.lengths(text.len()) {
            for start in 0..=last_start(length) {
                let piece = text.get(start..start + length);
                // Only a piece's first occurrence is tried, since that leaves the most text for the
                // rest of the pattern.
                if let Some(rest) = self.rests.get(piece)
                    && piece.and_then(|piece| text.find(piece)) == Some(start)
                {
                    rest.search(&text[start + length..], true, found);
                }
            }
        }
    }
}

impl<T: Default> Pieces<T> {
    fn place(&self, piece: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(held, _)| {
            #[cfg(test)]
            COMPARISONS.set(COMPARISONS.get() + 1);
            (held.len(), &**held).cmp(&(piece.len(), piece))
        })
    }

    fn entry(&mut self, piece: &str) -> &mut T {
        let place = self.place(piece).unwrap_or_else(|place| {
            self.0.insert(place, (piece.into(), T::default()));
            place
        });
        &mut self.0[place].1
    }

    fn get(&self, piece: Option<&str>) -> Option<&T> {
        Some(&self.0[self.place(piece?).ok()?].1)
    }

    /// Each length that some piece has, up to `most`.
    fn lengths(&self, most: usize) -> impl Iterator<Item = usize> {
        let mut left = &self.0[..];
        std::iter::from_fn(move || {
            let length = left.first()?.0.len();
            left = &left[left.partition_point(|(held, _)| held.len() == length)..];
            (length <= most).then_some(length)
        })
    }
}

#[cfg(test)]
thread_local! {
    /// The work of this thread's searches, for tests that must not go by the clock.
    pub(super) static COMPARISONS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[cfg(test)]
mod tests {
    use fabric_schemas::glob::glob;

    use super::*;

    /// Every text of up to five of these letters.
    fn texts(letters: &str) -> Vec<String> {
        let mut all = vec![String::new()];
        for next in 0.. {
            let Some(stem) = all.get(next).filter(|it| it.chars().count() < 5).cloned() else {
                break;
            };
            all.extend(letters.chars().map(|letter| format!("{stem}{letter}")));
        }
        all
    }

    #[test]
    fn a_search_finds_each_matching_pattern_once_and_no_other() {
        let (all, mut patterns) = (texts("ab*"), Patterns::default());
        for (place, pattern) in all.iter().enumerate() {
            *patterns.entry(pattern) = place;
        }
        for text in texts("abé") {
            let mut found = Vec::new();
            patterns.matching(&text, &mut |place| found.push(*place));
            found.sort_unstable();
            let expected = (0..all.len()).filter(|place| glob(&all[*place], &text));
            assert_eq!(found, expected.collect::<Vec<_>>(), "{text}");
        }
    }
}
