//! Describes a path on which every new flow is lost.

use whydns_core::{
    observe::{
        Impact,
        rules::{BlockScope, path_blocked::PathBlocked},
    },
    phrases::{count, listed},
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for PathBlocked {
    fn describe(&self, impact: &Impact) -> Words {
        let next_step = format!(
            "Look at the routes from {} to {}, and at any firewall between them",
            impact.node(),
            self.backend.host()
        );
        Words::new(seen(self, impact), next_step)
    }

    fn stage(&self, impact: &Impact) -> Option<Stage> {
        Some(impact.path_stage())
    }

    fn is_cause(&self) -> bool {
        false
    }
}

fn seen(block: &PathBlocked, impact: &Impact) -> String {
    let PathBlocked { server, uplink, .. } = block;
    let node = impact.node();
    let who = impact.who();
    let transport = block.transport.name();
    let mut seen = match block.scope {
        BlockScope::Node => format!(
            "{} from {who} left {node} for {server} over {transport} and none was answered",
            count(impact.queries, "query")
        ),
        BlockScope::Uplink => format!(
            "No {transport} query from {who} that left {node} by {uplink} was answered by \
             {server}, which answers over other uplinks"
        ),
        BlockScope::Pod => format!(
            "No {transport} query from {who} was answered by {server}, which answers other \
             clients on {node}"
        ),
    };
    if block.is_intermittent {
        seen += "; the path opens and closes again";
    }
    if block.also_blocked > 0 {
        let verb = if block.also_blocked == 1 { "is" } else { "are" };
        seen += &format!("; {} {verb} blocked too", count(block.also_blocked, "other backend"));
    }
    if block.answers_over_udp {
        seen += "; it answers over UDP, so only large answers fail";
    }
    if !block.answering.is_empty() {
        let verb = if block.answering.len() == 1 { "answers" } else { "answer" };
        seen += &format!("; {} {verb} normally", listed(&block.answering));
    }
    seen
}
