//! The laptop's side: it reaches the agents, merges their answers, and asks Kubernetes and the
//! cloud with the operator's own credentials.

#![forbid(unsafe_code)]

pub mod aws;
pub mod config;
pub mod ephemeral;
pub mod fleet;
pub mod post_mortem;
pub mod remote;
pub mod resolve;
