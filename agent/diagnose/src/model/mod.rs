//! The data that goes into [`diagnose`](crate::diagnose) and comes out of it.
//!
//! A [`Question`] says what a command wants to know. Each [`Request`] names one thing to read for it,
//! and [`Evidence`] holds what was read. The result is a [`Diagnosis`] with its [`Finding`]s.

mod audit;
pub mod aws;
mod change;
mod cluster;
pub mod container;
pub mod corefile;
mod coverage;
mod diagnosis;
mod evidence;
mod experiment;
mod finding;
pub mod firewall;
pub mod kubernetes;
mod log;
mod question;
mod readings;
mod request;
mod risk;
mod service_name;

pub use audit::{HostnameLookup, NodeAudit, ResolvConfQuirk, UplinkCounters};
pub use change::ClusterChange;
pub use cluster::{Absence, AbsentAgents, DnsServiceState, ScrapedMetrics};
pub use coverage::{Coverage, NodeGap, SharedBlindSpot, SharedEnvironment, SilentNode};
pub use diagnosis::{
    BackendAnswer, Check, CloudVerdict, Denial, Diagnosis, DnsPod, Experiment, FailedLookup,
    FailedTests, GateResult, Grade, HeldAnswer, Investigation, LookupDiagnosis, MatrixCell,
    MissingAgents, NamesSummary, Percentiles, PodDiagnosis, PodRoute, PolicyDenial, PolicySide,
    ProbeDiagnosis, ProbeOrigin, RouteHops, TrafficSeen, Witness,
};
pub use evidence::{AgentAnswer, ClusterNode, Evidence};
pub use experiment::{
    Aspect, Attempt, CpuUse, Ending, FailedFlow, Inspected, Inspection, LookupSettings, Manner,
    Place, ResolverMetrics, RouteEnd, RouteReport, Trial, TrialReport,
};
pub use finding::{Finding, LossCause, Spread, Stage, UNKNOWN_CAUSE, WeighedCause};
pub use log::{LogEvent, LogLine};
pub use question::{Gate, Inquiry, PodTarget, Question, Topic};
pub use readings::{Reading, Unread};
pub use request::{ArrivalsKey, Clients, LogKey, ObjectName, ReportKey, Request};
pub use risk::{KubeletDns, Level, Risk, RiskSearch, Source, TextSource};
pub use service_name::{ServiceDirectory, ServiceName};
