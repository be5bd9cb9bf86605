//! Puts a merged finding into words, once all of its evidence is in.
//!
//! The words begin as the hardest-hit node's. Each further source then replaces what it knows
//! better: the backend's agent, the Kubernetes API, and the cloud's rules.

use std::time::Duration;

use whydns_core::{
    correlate::Direction,
    diagnose::{
        Confidence, FindingRecord, Kind, MAX_NAMES, Words,
        causes::{
            dropped_on_node::Dropper, resolver_unavailable::Unavailability,
            slow_resolver::Bottleneck,
        },
    },
    facts::cloud::CloudFilters,
    phrases::{count, latency, quoted},
};

use super::merge::{CommonGroup, CommonOwner, Corroboration, DnsOutage, Merged};
use crate::protocol::answers::{CloudVerdict, FleetFinding, LossCause, PodTrouble};

impl Merged {
    pub fn in_words(&self) -> FleetFinding {
        let mut record = FindingRecord {
            since: self.since,
            time: self.time,
            last_seen: self.last_seen,
            caused_by: self.caused_by.clone(),
            queries: self.queries,
            clients: self.clients,
            affected: self.affected.clone(),
            ..self.lead.record.clone()
        };
        for name in self.others.iter().flat_map(|other| &other.record.names) {
            if record.names.len() < MAX_NAMES && !record.names.contains(name) {
                record.names.push(name.clone());
            }
        }
        let mut words = self.lead.words_as(self.caused_by.is_some());
        if let Some(corroboration) = &self.corroboration {
            let filters = CloudFilters::of(self.lead.environment().cloud);
            corroboration.revise(&mut record, &mut words, &filters);
        }
        if let Some(p99) = self.quick_at_home {
            blame_the_network(p99, &mut record, &mut words);
        }
        if let Some(outage) = &self.outage {
            words = outage.words();
        }
        if let Some(range) = self.missed_range {
            words.seen += &format!(
                ". That pod's address is outside the range {range}, which other pods on its node are in"
            );
            words.guess = Some("Other nodes likely have no route to it");
            words.next_step =
                "Recreate that pod. One that starts before the CNI is ready can get its address \
                 from another network in /etc/cni/net.d"
                    .into();
        }
        if let Some(denial) = &self.policy {
            words.seen += &format!(". {}", denial.message);
            words.guess = None;
            words.next_step.clone_from(&denial.next_step);
        }
        for verdict in &self.cloud {
            revise_by_cloud(verdict, &mut record, &mut words);
        }
        record.message = words.message();
        record.next_step = words.next_step;
        FleetFinding {
            record,
            nodes: self.nodes.clone(),
            group: self.common_group.as_ref().map(|group| group.name.clone()),
            shared: self.what_victims_share(),
            cause: self.corroboration.as_ref().map(|corroboration| corroboration.cause),
        }
    }

    fn what_victims_share(&self) -> Option<String> {
        let group = self.common_group.as_ref().map(|CommonGroup { name, size }| {
            let affected = self.nodes.len();
            let all = count(*size, "node");
            format!("every affected node is in node group {name} ({affected} of {all})")
        });
        let owner =
            self.common_owner.as_ref().map(|CommonOwner { namespace, workload }| match workload {
                Some(workload) => format!("every affected pod belongs to {namespace}/{workload}"),
                None => format!("every affected pod is in namespace {namespace}"),
            });
        group.into_iter().chain(owner).reduce(|first, second| format!("{first}; {second}"))
    }
}

impl Corroboration {
    fn revise(&self, record: &mut FindingRecord, words: &mut Words, filters: &CloudFilters) {
        let backend = &self.backend;
        let server = backend.host();
        let mut queries =
            format!("the last {} that {} lost", count(self.lost, "query"), self.client_node);
        let mut acquittal = "The network is not at fault";
        if self.explained < self.lost {
            queries = format!("{} of {queries}", self.explained);
            acquittal = "Most of the loss is not the network's";
        }
        let is_block = record.kind == Kind::PathBlocked;
        if is_block {
            record.confidence = Confidence::Corroborated.into();
        }
        words.guess = None;
        match self.cause {
            LossCause::PathBlocked => {
                record.direction = Some(Direction::Query.into());
                words.seen += &format!(". Of {queries}, the agent on {server} saw none arrive");
            }
            LossCause::ReturnPathBlocked => {
                record.direction = Some(Direction::Reply.into());
                words.seen = format!(
                    "The replies are lost on their way back: the agent on {server} saw {backend} \
                     answer {queries}"
                );
                words.next_step = if is_block && !filters.can_block_replies {
                    format!(
                        "The {} always let replies back, so look at the routes from {server} to the \
                         clients, and at any firewall appliance on them",
                        filters.name
                    )
                } else if is_block {
                    format!(
                        "Security groups always let replies back, so check the network ACLs of \
                         both subnets: out of {server}'s and into the clients', from port {} to \
                         ports 1024-65535",
                        backend.port
                    )
                } else {
                    format!(
                        "Look at the path back from {server}: its routes, and its interface's \
                         drop and allowance counters"
                    )
                };
            }
            LossCause::DroppedOnBackendNode => {
                reclassify(record, Kind::DroppedOnNode, Dropper::Other.into());
                record.direction = Some(Direction::Query.into());
                words.seen = format!(
                    "{acquittal}: {queries} reached {server}, whose kernel dropped \
                     them or their replies"
                );
                words.next_step = format!(
                    "Run `whydns trace --node {} --failures` to see what drops them",
                    quoted(&server)
                );
            }
            LossCause::SilentResolver => {
                reclassify(record, Kind::ResolverUnavailable, Unavailability::Silent.into());
                record.direction = None;
                words.seen = format!(
                    "{acquittal}: {queries} reached {backend} on {server}, which \
                     never answered"
                );
                words.next_step = "Read that resolver's log: it is stuck, or waiting for an \
                                   upstream that does not answer"
                    .into();
            }
        }
        if let Some(counterpart) = &self.counterpart {
            record.reason.clone_from(&counterpart.record.reason);
            record.direction.clone_from(&counterpart.record.direction);
            record.drop_reason.clone_from(&counterpart.record.drop_reason);
            words.next_step = counterpart.words().next_step;
        }
    }
}

/// Turns a finding of loss in the network into what the backend's node observed in its place.
fn reclassify(record: &mut FindingRecord, kind: Kind, reason: &str) {
    record.kind = kind.into();
    record.reason = Some(reason.into());
    record.scope = None;
    record.confidence = Confidence::Observed.into();
}

/// Words slowness that the backend's own node did not see. Its replies took `p99` there.
fn blame_the_network(p99: Duration, record: &mut FindingRecord, words: &mut Words) {
    let Some(server) = record.backend.as_ref().map(|backend| backend.host()) else { return };
    words.seen += &format!(
        ". On {server}, 99% of its replies took no more than {}, so the time goes to the network",
        latency(p99)
    );
    words.guess = None;
    words.next_step =
        format!("Look for a full link or queue on the way to {server}: `tc -s qdisc` at both ends");
    record.reason = Some(<&str>::from(Bottleneck::Network).into());
}

impl DnsOutage {
    pub(super) fn words(&self) -> Words {
        match self {
            Self::NoPodIsReady { pods, namespace, example, trouble } => {
                let namespace = quoted(namespace);
                let name = quoted(example);
                let describe = format!("`kubectl -n {namespace} describe pod {name}`");
                let logs = format!("kubectl -n {namespace} logs {name}");
                let next_step = match trouble {
                    _ if trouble.is_pending() => {
                        "DNS is the victim here, not the cause: give these \
                         pods a node. If nodes never join, run `whydns check` on one"
                            .into()
                    }
                    PodTrouble::Crashing { .. } => {
                        format!("Read `{logs} --previous` and {describe}")
                    }
                    _ => format!("Read `{logs}` and {describe}"),
                };
                Words::new(
                    format!("None of the {pods} DNS pods is ready. {name} {trouble}"),
                    next_step,
                )
            }
            Self::NoEndpoints { namespace, name, ready_pods } => {
                let seen = format!("The DNS Service {namespace}/{name} has no ready endpoint");
                let kubectl = format!("kubectl -n {}", quoted(namespace));
                let service = format!("`{kubectl} get service {} -o wide`", quoted(name));
                match ready_pods {
                    0 => Words::new(
                        format!("{seen}, and no DNS pod was found"),
                        format!(
                            "See what should make the pods that {service} selects: `{kubectl} get deployments,daemonsets`"
                        ),
                    ),
                    _ => Words::new(
                        format!(
                            "{seen}, although the cluster has {}",
                            count(*ready_pods, "ready DNS pod")
                        ),
                        format!("Compare the selector in {service} with those pods' labels"),
                    ),
                }
            }
        }
    }
}

fn revise_by_cloud(verdict: &CloudVerdict, record: &mut FindingRecord, words: &mut Words) {
    match verdict.allowed {
        Some(false) => {
            let commands: Vec<_> =
                verdict.denials.iter().map(|denial| format!("`{}`", denial.command)).collect();
            record.confidence = Confidence::Confirmed.into();
            words.seen += &format!(". {}", verdict.message);
            words.guess = None;
            words.next_step = format!("Add what is missing: {}", commands.join(" and "));
        }
        Some(true) => {
            words.next_step = "AWS's rules allow this path. If they were just changed, try again; \
                               if not, look at route tables and at firewalls between the nodes"
                .into();
        }
        None => {}
    }
}
