//! Finds the stage at which a lookup goes wrong, by changing one thing and asking again.
//!
//! A `Case` is one name as one pod looks it up. `client` tries what lies before cluster DNS, `path` the
//! way there, and `resolver` what lies behind. None of them names a cause. They find a `Trouble`,
//! and the files in `causes` then examine that.
//!
//! Like the rest of the diagnosis, this runs once for each round of evidence. A trial that has no result
//! yet is requested and returns `None`. So each step asks all that it needs before it looks at any result,
//! and concludes nothing from a result that is missing.

mod client;
mod conclusion;
pub mod handover;
mod lookup;
mod path;
mod resolver;

pub use conclusion::{Conclusion, conclude, upstreams_alone};
