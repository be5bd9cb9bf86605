//! Evaluates the policies on the way from one pod to its nameserver, as the engine on its node would. Both the
//! client's egress and the DNS pod's ingress must allow a query. Where the engine or a condition is unknown,
//! a query is called denied or allowed only if it is that either way.

use std::{net::IpAddr, rc::Rc};

use serde::{Deserialize, Serialize};
use whydns_core::{facts::environment::Cni, wire::packet::Transport};

use super::{
    advice,
    calico::CalicoPolicy,
    cilium::CiliumPolicy,
    cluster_wide::{ADMIN, BASELINE, CLUSTER, ClusterPolicy, OF_EKS},
    flow::{Action, Fit, Flow, Party, Policy, Stance},
    kubernetes::NetworkPolicy,
};
use crate::{
    model::{
        PolicyDenial, PolicySide, Reading,
        kubernetes::{ApiObject, Labels, Metadata, ObjectFilter, Pod, Scope},
    },
    reader::Reader,
};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Namespace {
    pub metadata: Metadata,
}

impl ApiObject for Namespace {
    const RESOURCE: &str = "v1/namespaces";
}

/// The server that a pod asks.
#[derive(Clone, Copy)]
pub enum Nameserver {
    /// The pods of cluster DNS, behind this address if that is known.
    ClusterDns(Option<IpAddr>),
    /// A cache or a resolver on the pod's own node.
    OnTheNode(IpAddr),
    Other(IpAddr),
}

#[derive(Default)]
pub struct Judgement {
    /// What surely keeps the pod from its nameserver, with at most one denial for each side.
    pub denials: Vec<PolicyDenial>,
    /// Why something else may do so too.
    pub doubt: Option<String>,
    pub proxied_by: Option<advice::ProxyPolicy>,
}

/// The policies that have been read, and why any kind could not be.
#[derive(Default)]
pub(super) struct Policies {
    pub all: Vec<Rc<dyn Policy>>,
    pub unread: Option<String>,
}

impl Policies {
    pub fn add<T: ApiObject + Policy + 'static>(
        &mut self,
        scope: Scope,
        reader: &Reader<'_>,
    ) -> Reading<()> {
        let policies = reader
            .list::<T>(scope, ObjectFilter::All)
            .inspect_err(|why| self.unread = Some(why.to_string()))?;
        self.all.extend(policies.into_iter().map(|it| Rc::new(it) as _));
        Ok(())
    }

    /// Only NetworkPolicies are indispensable. Any other kind that cannot be read leaves a doubt.
    fn read(home: &str, cni: Option<Cni>, reader: &Reader<'_>) -> Reading<Self> {
        let mut policies = Self::default();
        let mut needed = Ok(());
        for scope in [Scope::Namespace(home.into()), Scope::ClusterDns] {
            needed = needed.and(policies.add::<NetworkPolicy>(scope.clone(), reader));
            let _ = match cni {
                Some(Cni::Cilium) => policies.add::<CiliumPolicy<false>>(scope, reader),
                Some(Cni::Calico) => policies.add::<CalicoPolicy<false>>(scope, reader),
                _ => Ok(()),
            };
        }
        let _ = match cni {
            Some(Cni::Cilium) => policies.add::<CiliumPolicy<true>>(Scope::Cluster, reader),
            Some(Cni::Calico) => policies.add::<CalicoPolicy<true>>(Scope::Cluster, reader),
            Some(Cni::AwsVpc) => policies.add::<ClusterPolicy<OF_EKS>>(Scope::Cluster, reader),
            _ => Ok(()),
        };
        if !matches!(cni, Some(Cni::AwsVpc | Cni::KubeRouter)) {
            let _ = policies.add::<ClusterPolicy<ADMIN>>(Scope::Cluster, reader);
            let _ = policies.add::<ClusterPolicy<BASELINE>>(Scope::Cluster, reader);
            let _ = policies.add::<ClusterPolicy<CLUSTER>>(Scope::Cluster, reader);
        }
        if let Some(cni @ (Cni::Ovn | Cni::Antrea)) = cni {
            policies.unread = Some(format!("whydns does not read {cni}'s own kinds of policy"));
        }
        needed.map(|()| policies)
    }
}

pub fn judge(
    pod: &Pod,
    nameserver: Nameserver,
    cni: Option<Cni>,
    reader: &Reader<'_>,
) -> Reading<Judgement> {
    let home = &pod.metadata.namespace;
    let policies = Policies::read(home, cni, reader);
    let dns_pods = reader.dns_pods()?;
    let policies = policies?;
    if policies.all.is_empty() {
        return Ok(Judgement { doubt: policies.unread, ..Judgement::default() });
    }
    let labels_of = |name: &str| {
        Ok(reader.get::<Namespace>(Scope::Cluster, name)?.unwrap_or_default().metadata.labels)
    };
    let own_labels: Reading<Labels> = labels_of(home);
    let dns_labels =
        dns_pods.first().map_or(Ok(Labels::new()), |pod| labels_of(&pod.metadata.namespace))?;
    let dns_pods = dns_pods.iter().map(|pod| Party::of(pod, &dns_labels)).collect();
    Ok(judge_parties(&policies, &Party::of(pod, &own_labels?), dns_pods, nameserver, cni))
}

pub(super) fn judge_parties(
    policies: &Policies,
    client: &Party<'_>,
    dns_pods: Vec<Party<'_>>,
    nameserver: Nameserver,
    cni: Option<Cni>,
) -> Judgement {
    let servers = servers(nameserver, dns_pods);
    let proxied_by =
        policies.all.iter().find_map(|it| it.proxy_for(client)).map(advice::proxy_policy);
    let mut judgement =
        Judgement { denials: Vec::new(), doubt: policies.unread.clone(), proxied_by };
    for side in [PolicySide::Egress, PolicySide::Ingress] {
        for server in &servers {
            let views = views_of(server, side, nameserver, cni);
            let flow = |server, transport| Flow {
                side,
                client,
                server,
                transport,
                is_under_cilium: cni == Some(Cni::Cilium),
            };
            let mut denied = Vec::new();
            let mut reason = None;
            for transport in [Transport::Udp, Transport::Tcp] {
                let fates = Vec::from_iter(
                    views.iter().map(|view| fate_of(&flow(view, transport), policies)),
                );
                let is_sure = fates.iter().all(|fate| !fate.may_pass);
                let Some(refusal) = fates.into_iter().find_map(|fate| fate.refusal) else {
                    continue;
                };
                if is_sure {
                    denied.push(transport);
                    reason.get_or_insert(refusal);
                } else {
                    judgement.doubt = Some(advice::doubt(&refusal));
                }
            }
            if let Some(refusal) = reason {
                judgement.denials.push(advice::denial(
                    &refusal,
                    &flow(&views[0], denied[0]),
                    denied,
                ));
                break;
            }
        }
    }
    judgement
}

/// Those that a pod's queries go to.
fn servers(nameserver: Nameserver, mut dns_pods: Vec<Party<'_>>) -> Vec<Party<'_>> {
    let (ip, is_the_node) = match nameserver {
        Nameserver::OnTheNode(ip) => (ip, true),
        Nameserver::ClusterDns(Some(IpAddr::V4(ip))) if ip.is_link_local() => (ip.into(), true),
        Nameserver::Other(ip) => (ip, false),
        Nameserver::ClusterDns(_) => {
            // A pod that has no address yet gets no queries.
            dns_pods.retain(|party| !party.addresses.is_empty());
            return dns_pods;
        }
    };
    let named = dns_pods.into_iter().find(|party| party.addresses.contains(&ip));
    vec![named.unwrap_or(Party { pod: None, addresses: vec![ip], is_the_node })]
}

/// The server as the engine may see it. AWS's filters a query before the Service's address is translated, and
/// lets a selector stand for the Service of its pods too. The others filter afterwards.
fn views_of<'a>(
    server: &Party<'a>,
    side: PolicySide,
    nameserver: Nameserver,
    cni: Option<Cni>,
) -> Vec<Party<'a>> {
    let (PolicySide::Egress, Nameserver::ClusterDns(Some(service))) = (side, nameserver) else {
        return vec![server.clone()];
    };
    let untranslated = Party { addresses: vec![service], ..server.clone() };
    match cni {
        Some(Cni::AwsVpc) => vec![untranslated],
        None => vec![server.clone(), untranslated],
        Some(_) => vec![server.clone()],
    }
}

/// The policies that stop a flow.
pub(super) struct Refusal<'a> {
    pub by: Vec<((&'static str, &'static str), &'a Metadata)>,
    /// The number of the rule that denies it. Without one, the policies isolate its pod and no rule allows it.
    pub rule: Option<usize>,
}

/// A flow that may pass and also has a refusal depends on something that was not evaluated.
struct Fate<'a> {
    may_pass: bool,
    refusal: Option<Refusal<'a>>,
}

fn fate_of<'a>(flow: &Flow<'_>, policies: &'a Policies) -> Fate<'a> {
    let mut stances = Vec::from_iter(policies.all.iter().flat_map(|policy| policy.stances(flow)));
    stances.sort_by(|a, b| a.tier.cmp(&b.tier).then(a.order.total_cmp(&b.order)));
    let mut fate = Fate { may_pass: false, refusal: None };
    for tier in stances.chunk_by(|a, b| a.tier == b.tier) {
        if !goes_past(tier, &mut fate) {
            return fate;
        }
    }
    Fate { may_pass: true, ..fate }
}

/// Adds what one tier may do with a flow, and says whether the flow can reach the next.
fn goes_past<'a>(tier: &[Stance<'a>], fate: &mut Fate<'a>) -> bool {
    let mut may_go_on = false;
    for stance in tier {
        for (at, &(fit, action)) in
            stance.rules.iter().enumerate().filter(|(_, (fit, _))| *fit > Fit::No)
        {
            match action {
                Action::Allow => fate.may_pass = true,
                Action::Deny => {
                    fate.refusal = Some(Refusal {
                        by: vec![(stance.kind, stance.metadata)],
                        rule: Some(at + 1),
                    })
                }
                Action::Pass => may_go_on = true,
                Action::Log => continue,
            }
            if fit == Fit::Yes {
                return may_go_on;
            }
        }
    }
    let mut by = Vec::<(_, &Metadata)>::new();
    for Stance { kind, metadata, .. } in tier.iter().filter(|stance| stance.isolates > Fit::No) {
        if !by.iter().any(|(other, it)| other == kind && it.name == metadata.name) {
            by.push((*kind, metadata));
        }
    }
    if !by.is_empty() {
        fate.refusal = Some(Refusal { by, rule: None });
    }
    may_go_on || tier.iter().all(|stance| stance.isolates < Fit::Yes)
}
