//! The answers of `resolve` and `probe`, which `-o json` prints as they are.

use std::net::IpAddr;

use serde::Serialize;
use whydns_core::{
    diagnose::Verdict, facts::BackendRef, record::Query, versions::Word, wire::packet::Transport,
};

use super::{
    answers::{CloudVerdict, FleetFinding, PathMatrix, PolicyDenial, SharedBlindSpot},
    audit::Item,
    probe::Libc,
};

/// The answer of `resolve`.
#[derive(Serialize)]
pub struct Resolution {
    pub pod: String,
    pub node: String,
    pub name: String,
    /// The library whose way of searching was followed.
    pub libc: Word<Libc>,
    pub resolved: bool,
    pub resolved_as: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub duration_us: u64,
    #[serde(flatten)]
    pub conclusion: Conclusion,
    pub tried: Vec<Query>,
    pub backends: Vec<BackendAnswer>,
    pub findings: Vec<FleetFinding>,
    pub configuration: Vec<Item>,
    pub policies: Vec<PolicyDenial>,
    pub aws: Option<Vec<CloudVerdict>>,
    pub blind_spots: Vec<SharedBlindSpot>,
    /// What the tests left out, in words.
    pub notes: Vec<String>,
}

/// What a lookup and the tests of its backends come to.
#[derive(Debug, Serialize)]
pub struct Conclusion {
    /// It is `None` only if the name resolved on every path.
    pub cause: Option<String>,
    pub message: String,
    pub next_step: Option<String>,
    /// Whether these are the words of one of the findings, so that text need not repeat them.
    #[serde(skip)]
    pub is_a_finding: bool,
}

/// What one backend said when it was asked directly over one transport.
#[derive(Serialize)]
pub struct BackendAnswer {
    #[serde(flatten)]
    pub backend: BackendRef,
    pub transport: Word<Transport>,
    /// That of the deciding query. A denial is `ok` too.
    pub verdict: Word<Verdict>,
    /// Whether every query got an address.
    pub resolved: bool,
    pub queries: usize,
    pub failed: usize,
    /// The first query that got no address, or else the first of all.
    pub query: Query,
}

/// The answer of `probe`.
#[derive(Serialize)]
pub struct ProbeMatrix {
    #[serde(flatten)]
    pub matrix: PathMatrix,
    pub failures: Vec<FailedTests>,
    pub origins: Vec<ProbeOrigin>,
    pub notes: Vec<String>,
}

/// The tests for one name that failed in the same way at one server.
#[derive(Serialize)]
pub struct FailedTests {
    pub name: String,
    pub server: BackendRef,
    /// The verdict, or for an answer that was a denial its reply code.
    pub result: String,
    /// Whether the server did answer, but denied the name.
    pub denied: bool,
    pub nodes: Vec<String>,
}

/// A place that a node's queries were sent from.
#[derive(Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct ProbeOrigin {
    pub node: String,
    /// The pod whose network namespace was used, or `None` for the node's own.
    pub pod: Option<String>,
}
