//! A split is what the failures share that the successes do not, with both counts.

use serde::{Deserialize, Serialize};

use super::Property;
use crate::{
    diagnose::{Words, evidence::Impact},
    facts::cloud::CloudFilters,
    versions::Word,
};

/// How many queries of some kind there were, and how many of them had the trouble.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Score {
    pub failed: u64,
    pub queries: u64,
}

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Split {
    pub property: Word<Property>,
    /// What the failures share, such as "from ports under 1024".
    pub shared: String,
    /// The queries that share it, and all the others that went the same way meanwhile.
    pub with: Score,
    pub without: Score,
    /// Whether the counts are scaled up from a sample, as they are on a busy node.
    pub is_estimate: bool,
    /// Whether the same clients were answered earlier, when they were on the split's other side.
    pub has_changed: bool,
}

impl Split {
    /// Whether it only tells some senders from others.
    pub fn is_by_source(&self) -> bool {
        match self.property.known() {
            Some(Property::SourceNat) => !self.has_changed,
            Some(Property::Uplink | Property::Workload | Property::Client) => true,
            _ => false,
        }
    }

    /// Adds the split to a finding's words. `is_loss` says that the trouble is a lack of replies.
    ///
    /// A guess was made without the split, so it is withdrawn unless the split agrees with it.
    pub fn reword(&self, words: Words, is_loss: bool, impact: &Impact) -> Words {
        let node = impact.node();
        let has_acls = CloudFilters::of(impact.environment.cloud).can_block_replies;
        let Self { shared, with, without, .. } = self;
        let about = if self.is_estimate { "about " } else { "" };
        let seen = format!(
            "{}. It happened to {about}{} of {} queries {shared}, and to {} of {} others",
            words.seen, with.failed, with.queries, without.failed, without.queries
        );
        let (guess, next_step) = match self.property.known() {
            Some(Property::SourcePort) if is_loss && has_acls => (
                Some("A network ACL likely lets replies back to only some ports"),
                format!(
                    "Let the network ACLs of both subnets pass replies from port 53 to every port \
                     that {node} sends from. Source NAT can choose ports outside the usual range"
                ),
            ),
            Some(Property::SourceNat) if is_loss && self.has_changed => (
                Some(
                    "Their source address has changed since they were answered, so a masquerade rule is the likely cause",
                ),
                format!(
                    "Look for the rule on {node} with `nft list ruleset | grep -i masq`. A reload \
                     of the firewall removes it, until the CNI is restarted"
                ),
            ),
            // A security group can tell sources apart, and nothing else about a query.
            _ if self.is_by_source() => (words.guess, words.next_step),
            _ if is_loss => (
                None,
                format!(
                    "Look for what treats queries {shared} differently, on the way or at the server"
                ),
            ),
            _ => (None, words.next_step),
        };
        Words { seen, guess, next_step }
    }
}
