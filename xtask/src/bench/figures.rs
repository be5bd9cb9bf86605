//! Repeated measurements, and how they are printed.

use std::fmt;

/// One figure from each round.
#[derive(Clone, Default)]
pub struct Series(pub Vec<f64>);

/// What a median should be.
#[derive(Clone, Copy)]
pub enum Goal {
    AtMost(f64),
    AtLeast(f64),
}

impl Series {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    /// Each round's figure over `other`'s of the same round, which cancels the machine's drift.
    pub fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs).collect())
    }

    /// The least, the median and the greatest.
    fn spread(&self) -> [f64; 3] {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        [sorted[0], sorted[last / 2].midpoint(sorted[last.div_ceil(2)]), sorted[last]]
    }

    pub fn show(&self, what: &str) {
        println!("measured: {what:58} {self}");
    }

    pub fn judge(&self, what: &str, target: Goal) {
        let median = self.spread()[1];
        let (met, words, bound) = match target {
            Goal::AtMost(bound) => (median <= bound, "at most", bound),
            Goal::AtLeast(bound) => (median >= bound, "at least", bound),
        };
        let outcome = if met { "met" } else { "MISSED" };
        println!("measured: {what:58} {self}; {words} {}: {outcome}", rounded(bound));
    }
}

impl From<f64> for Series {
    fn from(value: f64) -> Self {
        Self(vec![value])
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, greatest] = self.spread().map(rounded);
        match self.0.len() {
            1 => write!(f, "{median:>7}"),
            rounds => write!(f, "{median:>7} ({least} to {greatest}, {rounds} rounds)"),
        }
    }
}

fn rounded(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}
