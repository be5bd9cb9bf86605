//! Describes an answer that other answers contradict.

use whydns_core::observe::{Impact, rules::wrong_answer::WrongAnswer};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for WrongAnswer {
    fn describe(&self, impact: &Impact) -> Words {
        let server = &self.server;
        let queries = impact.queries();
        match &self.wildcard {
            Some((domain, address)) => Words::new(
                format!(
                    "Unrelated names all get the address {address} under the search domain \
                     {domain}, so {queries} never reached the name that was meant"
                ),
                format!(
                    "Remove the wildcard record of {domain}, or take that domain off the search \
                     list, which pods get from the node's resolv.conf"
                ),
            ),
            None if self.wavers => Words::new(
                format!(
                    "{server} answered NXDOMAIN to {queries}, for names that it keeps confirming in \
                     between"
                ),
                "For a name in the cluster, look for a pod whose readiness comes and goes. For \
                 another, the servers behind that one likely differ: trace on its node",
            ),
            None if self.is_upstream => Words::new(
                format!(
                    "The upstream {server} answered NXDOMAIN to {queries}, for names that another \
                     upstream of that resolver keeps confirming"
                ),
                format!(
                    "The resolver picks either upstream, and believes an NXDOMAIN. Forward that zone \
                     only to servers that know it, or take {server} out of `forward`"
                ),
            ),
            None => Words::new(
                format!(
                    "{server} answered NXDOMAIN to {queries}, for names that another backend keeps \
                     confirming"
                ),
                "Caches can differ for 30 s after a name is made. Beyond that, one of the two has \
                 lost its watch: this one if the Service exists, and the other if it was deleted. \
                 For an outside name, compare their upstreams",
            ),
        }
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        Some(if self.wildcard.is_some() { Stage::SearchList } else { Stage::Record })
    }

    fn is_cause(&self) -> bool {
        self.wildcard.is_some()
    }
}
