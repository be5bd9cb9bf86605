//! Describes queries that were lost while the EC2 instance was over an allowance.

use whydns_core::{
    facts::Counter,
    observe::{Impact, rules::allowance_exceeded::AllowanceExceeded},
};

use super::{Circumstances, Describe, Words, lost_in_network::top_talkers};
use crate::model::Stage;

impl Describe for AllowanceExceeded {
    fn describe(&self, impact: &Impact) -> Words {
        let counter = self.counter;
        let talkers = top_talkers(&self.talkers);
        let seen = format!(
            "{} {} lost while {counter} rose on {}, so EC2 likely dropped them{talkers}",
            impact.queries(),
            impact.were(),
            impact.node()
        );
        let next_step = match counter {
            Counter::LinkLocalAllowance => {
                "Send the VPC resolver under 1,024 packets a second from each interface: cache on \
                 the node, and spread the DNS pods over more nodes"
            }
            Counter::ConntrackAllowance => {
                "The instance tracks too many connections: use a larger one, or shorten the \
                 interface's connection tracking timeouts"
            }
            Counter::InboundAllowance | Counter::OutboundAllowance => {
                "The instance is at its bandwidth limit, or has used up its burst credits: find \
                 the bulk transfer and limit it, or use a larger instance"
            }
            _ => {
                "The instance is at its packet rate limit: use a larger one, or move traffic off it"
            }
        };
        Words::new(seen, next_step)
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        Some(if self.counter == Counter::LinkLocalAllowance {
            Stage::Upstream
        } else {
            Stage::Network
        })
    }

    fn is_cause(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use whydns_core::testing::{rig::Rig, scenario::prelude::*};

    #[test]
    fn a_rising_allowance_explains_loss_and_no_security_group_is_blamed() {
        for (counter, server) in
            [(Counter::LinkLocalAllowance, VPC_RESOLVER), (Counter::ConntrackAllowance, BACKEND)]
        {
            let mut rig = Rig::default();
            rig.engine.facts.pods.values_mut().for_each(|pod| pod.answers = true);
            rig.engine
                .facts
                .node
                .rises
                .entry(counter)
                .or_default()
                .add(rig.now, rig.now + ms(1000));
            (0..12).for_each(|n| _ = rig.ask_of(if n < 9 { 7 } else { 3 }, server, server));
            rig.wait(ms(7000));
            let message = crate::describe(&rig.heard.observations[0]).message;
            assert_eq!(rig.news(), ["+allowance_exceeded", "+lost_in_network/no_reply <"]);
            assert!(
                message.contains(&counter.to_string())
                    && message.ends_with("10.0.1.7 (9 queries) and 10.0.1.3 (3 queries)"),
                "{message}"
            );
        }
    }
}
