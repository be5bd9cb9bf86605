//! The properties by which failed queries can differ from answered ones.

use std::{hash::BuildHasher, sync::Arc};

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};
use strum::EnumIter;

use super::Sample;
use crate::{
    correlate::Exit,
    facts::{ClientRef, Facts},
    observe::verdict::ClientId,
    wire::{dns::PLAIN_SIZE, packet::Endpoint},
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

/// The value of a [`Property`] that the failed queries share. It is never a name that was asked for.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Shared {
    PortsUnder(u16),
    PortsFrom(u16),
    NodeAddress(bool),
    Uplink(Option<Arc<str>>),
    Qtype(String),
    Edns(bool),
    Paired(bool),
    Outside(bool),
    Domain,
    Workload(String),
    Node,
    Client(ClientRef),
    Socket(Endpoint),
    /// `history.db` of format 1 kept only a phrase, such as "from ports under 1024".
    StoredText {
        message: String,
    },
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
            Property::Client => hasher.hash_one(sample.client_id),
            Property::Socket => hasher.hash_one(sample.client),
        })
    }

    /// What its members have in common.
    pub fn shared(&self, facts: &Facts) -> Shared {
        let example = &self.example;
        let is_set = self.value_of(example) == Some(1);
        let pod = example.client_id.pod().and_then(|pod| facts.pods.get(&pod));
        match self.property {
            Property::SourcePort if is_set => Shared::PortsUnder(self.limit),
            Property::SourcePort => Shared::PortsFrom(self.limit),
            Property::SourceNat => Shared::NodeAddress(is_set),
            Property::Uplink => Shared::Uplink(match example.exit {
                Some(Exit::Uplink(id)) => facts.uplinks.get(&id).map(|uplink| uplink.name.clone()),
                _ => None,
            }),
            Property::Type => Shared::Qtype(
                example.question.map(|it| it.qtype.mnemonic().into()).unwrap_or_default(),
            ),
            Property::Edns => Shared::Edns(is_set),
            Property::Pairing => Shared::Paired(is_set),
            Property::Zone => Shared::Outside(is_set),
            Property::Domain => Shared::Domain,
            Property::Socket => Shared::Socket(example.client),
            Property::Workload if let Some(pod) = pod => Shared::Workload(pod.workload_label()),
            _ if example.client_id == ClientId::Node => Shared::Node,
            Property::Workload | Property::Client => {
                Shared::Client(ClientRef::new(example.client.ip, example.client_id.pod(), facts))
            }
        }
    }
}
