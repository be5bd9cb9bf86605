//! The flags that say which time, and which namespace, a question is about.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use whydns_core::history::ReportRequest;

use super::moment::Moment;
use crate::protocol::values::object_name;

const USUAL_SPAN: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Debug, clap::Args)]
pub struct WindowOptions {
    /// From when: 8h, 2d, or in UTC 03:00 or '2026-03-02 03:00' [default: 15m before the end]
    #[arg(long, value_name = "WHEN")]
    since: Option<Moment>,

    /// Until when, in the same forms [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<Moment>,
}

impl WindowOptions {
    /// The request for this time, as of now.
    pub fn request(&self) -> Result<ReportRequest> {
        let now = Timestamp::now();
        let until = self.until.map(|until| until.age(now)).filter(|age| age.is_positive());
        let until = until.map(|age| age.unsigned_abs());
        let since = match self.since.map(|since| since.age(now)) {
            Some(age) => {
                ensure!(
                    age.is_positive(),
                    "--since is in the future: times without a zone are UTC, which is now {}",
                    now.strftime("%F %T")
                );
                age.unsigned_abs()
            }
            None => until.unwrap_or_default().saturating_add(USUAL_SPAN),
        };
        ensure!(until < Some(since), "--until must be later than --since");
        Ok(ReportRequest { since, until, ..ReportRequest::default() })
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct NamespaceOptions {
    /// Only the pods of this namespace
    #[arg(short, long, value_parser = object_name)]
    namespace: Option<String>,

    /// The pods of every namespace, which is the default
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
}

impl NamespaceOptions {
    pub fn narrow(&self, request: ReportRequest) -> ReportRequest {
        ReportRequest { namespace: self.namespace.as_deref().map(Into::into), ..request }
    }
}
