//! What an agent, a command and the scripts that read their JSON exchange.
//!
//! The JSON that commands print is a promise to users: fields and words may be added, but none may
//! change. What commands and agents send each other is versioned by [`api::PROTOCOL`].

#![forbid(unsafe_code)]

pub mod answers;
pub mod api;
pub mod audit;
pub mod backlog;
pub mod briefing;
mod coverage;
pub mod dns_service;
pub mod filter;
pub mod kubernetes;
pub mod pod_ref;
pub mod probe;
pub mod probed;
pub mod recording;
pub mod review;
pub mod stream;
pub mod subscriber;
pub mod values;
pub mod view;
