//! The properties by which failed queries can differ from answered ones.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};
use strum::EnumIter;

use super::Sample;
use crate::{
    correlate::Exit,
    diagnose::Asker,
    facts::{ClientRef, Facts},
    wire::dns::PLAIN_SIZE,
};

/// The ports at which the usual ranges of source ports begin or end: those of a NAT gateway, of Linux
/// and of IANA.
const PORT_LIMITS: [u16; 4] = [1024, 32768, 49152, 61000];

/// Where two properties split the same queries, the one that comes first here is told.
#[derive(Clone, Copy, Debug, Deserialize, EnumIter, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Property {
    SourcePort,
    /// Whether the network saw the node's address or the client's own.
    SourceNat,
    Uplink,
    Type,
    Edns,
    /// Whether the name is in the cluster.
    Zone,
    Domain,
    Workload,
    Client,
    Socket,
    /// Whether the socket sent another query at the same moment.
    Pairing,
}

/// The queries that agree with one example in one property.
#[derive(Clone, Copy, Debug)]
pub struct Cohort {
    pub property: Property,
    /// For source ports, the limit that the example is on one side of.
    limit: u16,
    pub example: Sample,
}

impl Cohort {
    /// Every cohort that `example` is a member of.
    pub fn all_of(example: Sample, property: Property) -> impl Iterator<Item = Self> {
        let limits = if property == Property::SourcePort { &PORT_LIMITS[..] } else { &[0] };
        let all = limits.iter().map(move |&limit| Self { property, limit, example });
        all.filter(move |cohort| cohort.value_of(&example).is_some())
    }

    pub fn has(&self, sample: &Sample) -> bool {
        self.value_of(sample) == self.value_of(&self.example)
    }

    /// A number that stands for the value which `sample` has, if it has one.
    fn value_of(&self, sample: &Sample) -> Option<u64> {
        let hasher = FixedState::default();
        Some(match self.property {
            Property::SourcePort => (sample.outside.port < self.limit).into(),
            Property::SourceNat => sample.has_nodes_address.into(),
            Property::Uplink => match sample.exit? {
                Exit::Uplink(uplink) => uplink.0.into(),
                Exit::Pod(_) => return None,
            },
            Property::Type => sample.question?.qtype.0.into(),
            Property::Edns => (sample.offered_size? > PLAIN_SIZE).into(),
            Property::Pairing => sample.is_paired.into(),
            Property::Zone => sample.question?.is_outside.into(),
            Property::Domain => sample.question?.domain,
            Property::Workload => sample.workload?,
            Property::Client => hasher.hash_one(sample.asker),
            Property::Socket => hasher.hash_one(sample.client),
        })
    }

    /// What its members have in common, as words that follow "queries". They never have a name that
    /// was asked for.
    pub fn describe(&self, facts: &Facts) -> String {
        let example = &self.example;
        let is_set = self.value_of(example) == Some(1);
        let either = |set: &str, unset: &str| if is_set { set } else { unset }.to_owned();
        let pod = example.asker.pod().and_then(|pod| facts.pods.get(&pod));
        match self.property {
            Property::SourcePort if is_set => format!("from ports under {}", self.limit),
            Property::SourcePort => format!("from port {} or above", self.limit),
            Property::SourceNat => either("with the node's address", "with a pod's own address"),
            Property::Uplink => match example.exit {
                Some(Exit::Uplink(id)) if let Some(uplink) = facts.uplinks.get(&id) => {
                    format!("that left by {}", uplink.name)
                }
                _ => "that left by one uplink".into(),
            },
            Property::Type => {
                let qtype = example.question.map(|it| it.qtype.mnemonic()).unwrap_or_default();
                format!("of type {qtype}")
            }
            Property::Edns => either("with EDNS", "without EDNS"),
            Property::Pairing => either("sent in pairs from one socket", "sent singly"),
            Property::Zone => either("for outside names", "for names in the cluster"),
            Property::Domain => "for one domain".into(),
            Property::Workload if let Some(pod) = pod => format!("from {}", pod.workload_label()),
            _ if example.asker == Asker::Node && self.property != Property::Socket => {
                "from the node itself".into()
            }
            Property::Workload | Property::Client => {
                format!("from {}", ClientRef::new(example.client.ip, example.asker.pod(), facts))
            }
            Property::Socket => format!("from the socket {}", example.client),
        }
    }
}
