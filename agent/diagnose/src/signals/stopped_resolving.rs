//! Describes a zone or a watched name that keeps failing.

use whydns_core::{
    observe::{
        Impact, LastAnswer,
        rules::stopped_resolving::{Standing, StoppedResolving},
    },
    phrases::{count, quoted},
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for StoppedResolving {
    fn describe(&self, impact: &Impact) -> Words {
        let zone = self.zone.as_deref().unwrap_or_default();
        let result = self.rcode.as_deref().unwrap_or("no reply");
        let how = if self.is_denied {
            "got NXDOMAIN from a zone above it, so its own servers are no longer asked"
        } else {
            "failed while other names resolved"
        };
        let lookups = count(self.failures, "lookup");
        let mut seen = match self.standing {
            Standing::ForwardedZone => format!(
                "CoreDNS gets {result} from {}, its server for {zone}",
                impact.destination().map_or("its forwarder".into(), |ip| ip.to_string())
            ),
            Standing::WatchedName => {
                format!("The watched name {zone} gets {result} on {}", impact.node())
            }
            Standing::PrivateZone => format!(
                "A zone that gave private addresses has stopped resolving: {lookups} in it {how}"
            ),
            Standing::PublicZone => {
                format!("An outside zone has stopped resolving: {lookups} in it {how}")
            }
        };
        seen.extend(self.last_answer.as_ref().map(|last| format!(". {}", last_resolved(last))));
        let next_step = match self.standing {
            Standing::ForwardedZone => "Check that server and the way to it, and whether the Corefile has the right address for it".into(),
            Standing::WatchedName => format!("Check its record, and the server that should have it. `whydns names --name {}` lists who depends on it", quoted(zone)),
            _ => "Check the zone's own servers, and the `forward` or the cloud's resolver rule that leads to them".into(),
        };
        Words::new(seen, next_step)
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        (self.standing == Standing::ForwardedZone).then_some(Stage::Upstream)
    }

    fn is_cause(&self) -> bool {
        false
    }
}

pub fn last_resolved(last: &LastAnswer) -> String {
    let asker = last.namespace.as_ref().zip(last.workload.as_ref());
    let asker = asker
        .map(|(namespace, workload)| format!(", for {namespace}/{workload}"))
        .unwrap_or_default();
    format!("It last resolved at {}, to {}{asker}", last.time.strftime("%F %T UTC"), last.address)
}
