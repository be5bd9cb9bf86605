//! The one place that decides causes: evidence goes in, and a diagnosis comes out.
//!
//! ```text
//! survey ──▶ analysis of each observation ──▶ incidents ──▶ findings ──▶ answers
//!                 ▲         ▲        ▲
//!              signals     loss    causes
//! ```
//!
//! [`wants`] and [`diagnose`] are the same computation. All of it reads the evidence through a `Reader`,
//! which notes whatever is not there yet. So a cause asks for something simply by reading it.
//!
//! Like the core, this crate does no I/O. It is apart from the core because none of it runs for each
//! packet, so it is built for size and not for speed.

mod analysis;
mod answers;
mod case;
mod causes;
mod changes;
mod cluster_dns;
mod findings;
mod incidents;
mod investigate;
mod loss;
pub mod model;
mod outages;
mod reader;
pub mod redact;
mod risks;
mod services;
mod signals;
mod survey;
#[cfg(test)]
mod tests;
mod weight;

use whydns_core::{history::ReportRequest, observe::Observation};

use self::{analysis::Analysis, reader::Reader};
pub use self::{outages::victims, risks::risk_codes, signals::remedy};
use crate::model::{Diagnosis, Evidence, Finding, Question, Request, Topic};

/// What should be read or tried next. It is empty once nothing more would change the diagnosis.
pub fn wants(evidence: &Evidence, question: &Question) -> Vec<Request> {
    let reader = Reader::new(evidence, question);
    answers::answer(&reader);
    reader.into_requests()
}

pub fn diagnose(evidence: &Evidence, question: &Question) -> Diagnosis {
    answers::answer(&Reader::new(evidence, question))
}

/// The finding for one observation when there is no other evidence, as in a trace, a log or an Event.
pub fn describe(observation: &Observation) -> Finding {
    let evidence = Evidence::default();
    let question = Question::new(Topic::Cluster, ReportRequest::default());
    let analysis = Analysis::of(observation, None, &Reader::new(&evidence, &question));
    findings::of_observation(observation, &analysis, observation.caused_by.clone())
}
