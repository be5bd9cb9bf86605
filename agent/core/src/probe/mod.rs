//! What whydns needs in order to send queries of its own: which names a pod's library would ask for,
//! and a diagnosis of those queries that is kept apart from the applications'.

mod hosts;
mod inquest;
mod search;
#[cfg(test)]
mod tests;

pub use hosts::hosts_entries;
pub use inquest::Inquest;
pub use search::{Told, TypedName, ends_search, query_message};
