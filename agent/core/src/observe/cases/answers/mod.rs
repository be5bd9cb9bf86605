//! Compares answers with each other, to find those that cannot all be right.

mod contests;
mod wildcards;

pub use contests::{Contests, Dissent};
pub use wildcards::Wildcards;
