//! The one rule by which `status`, `paths`, `explain` and `check` call DNS healthy.

use serde::{Deserialize, Serialize};

/// What an answer comes to. JSON has it as `healthy`: `true`, `false` or `null`.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(from = "Option<bool>", into = "Option<bool>")]
pub enum Health {
    Healthy,
    Failing,
    /// No fault was found, but one could have gone unseen.
    #[default]
    Uncertain,

    /// No fault was found, but there was no query that could have shown one.
    Idle,
}

impl Health {
    /// A fault counts however little was seen. Its absence counts only if everything was seen.
    pub fn judge(fault_is_open: bool, saw_everything: bool) -> Self {
        match (fault_is_open, saw_everything) {
            (true, _) => Self::Failing,
            (false, true) => Self::Healthy,
            (false, false) => Self::Uncertain,
        }
    }

    /// The same health, for an answer that rests on watching so many queries.
    pub fn given_queries(self, queries: u64) -> Self {
        if self == Self::Healthy && queries == 0 { Self::Idle } else { self }
    }
}

impl From<Option<bool>> for Health {
    fn from(healthy: Option<bool>) -> Self {
        match healthy {
            Some(true) => Self::Healthy,
            Some(false) => Self::Failing,
            None => Self::Uncertain,
        }
    }
}

impl From<Health> for Option<bool> {
    fn from(health: Health) -> Self {
        match health {
            Health::Healthy => Some(true),
            Health::Failing => Some(false),
            Health::Uncertain | Health::Idle => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_not_health_and_hides_no_fault() {
        let idle = Health::Healthy.given_queries(0);
        assert_eq!((idle, Option::<bool>::from(idle)), (Health::Idle, None));
        assert_eq!(Health::Healthy.given_queries(1), Health::Healthy);
        assert_eq!(Health::Failing.given_queries(0), Health::Failing);
    }

    #[test]
    fn health_needs_everything_seen_and_a_fault_does_not() {
        for (fault_is_open, saw_everything, json) in [
            (false, true, "true"),
            (false, false, "null"),
            (true, true, "false"),
            (true, false, "false"),
        ] {
            let health = Health::judge(fault_is_open, saw_everything);
            assert_eq!(serde_json::to_string(&health).unwrap(), json);
            assert_eq!(serde_json::from_str::<Health>(json).unwrap(), health);
        }
    }
}
