//! What an agent, a command and the scripts that read their JSON exchange.
//!
//! All of it is a promise to users and to other versions of whydns. Fields and words may be added,
//! and a reader keeps those that it does not know: see [`whydns_core::versions`].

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
pub mod released;
pub mod review;
pub mod stream;
pub mod subscriber;
pub mod values;
pub mod view;
