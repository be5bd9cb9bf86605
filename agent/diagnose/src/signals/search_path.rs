//! Describes a search list that multiplies a workload's queries.

use whydns_core::{
    observe::{Impact, rules::search_path::SearchPath},
    phrases::count,
};

use super::{Describe, Words};
use crate::model::Stage;

impl Describe for SearchPath {
    fn describe(&self, impact: &Impact) -> Words {
        let needed = impact.queries;
        let sent = needed.saturating_add(self.wasted);
        let factor = sent as f64 / needed.max(1) as f64;
        let ndots = self.ndots;
        let next_step = if self.has_musl {
            let broken = if ndots == 1 { "db.shop" } else { "db.shop.svc" };
            format!(
                "End external names with a dot. Its image has musl, under which an ndots of {ndots} \
                 would stop names like {broken} from resolving"
            )
        } else {
            format!(
                "Set the dnsConfig option ndots to {ndots} in its pod template, or end external \
                 names with a dot"
            )
        };
        Words::new(
            format!(
                "The search list makes {} send {factor:.0} times the queries that it needs for \
                 full names: {} for {needed}",
                self.workload,
                count(sent, "query")
            ),
            next_step,
        )
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        Some(Stage::SearchList)
    }
}
